"""Any tf.data pipeline as a PyTorch dataset that shards itself."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from tfbridge.batches.assembly import to_tensors
from tfbridge.batches.nesting import AtomicList
from tfbridge.batches.ragged import Ragged
from tfbridge.datasets.base import ShardedDataset
from tfbridge.datasets.iterator import refuse_sharding_again
from tfbridge.distributed.agreement import Claim
from tfbridge.distributed.counted_pass import CountedPass
from tfbridge.distributed.topology import Placement
from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.features.fields import TensorSpec
from tfbridge.host.tensorflow_runtime import import_tensorflow, on_cpu
from tfbridge.pickling import pickled_publicly
from tfbridge.plan.hashing import AUGMENTATION, ORDER, derive_key

# Where each op that orders elements at random takes its two seeds.
_SEED_INPUTS = {"Shuffle": slice(2, 4), "SamplingDataset": slice(2, 4), "RandomDataset": slice(2)}
_EACH_PASS_ATTRIBUTES = "reshuffle_each_iteration", "rerandomize_each_iteration"


@pickled_publicly
class FromTFData(ShardedDataset):
    """A dataset that deals the elements of a tf.data pipeline to ranks and workers, as tensors.

        dataset = FromTFData(lambda: tf.data.TFRecordDataset(files).shuffle(10_000),
                             then=lambda share: share.map(parse).batch(64))

    Args:
        source: a function that builds the pipeline, or a pipeline. Every process runs all of it,
            under the same seed, and keeps its share.
        then: continues the pipeline on this process's share. Put costly work here.
        remainder: "repeat", "drop" or "uneven", for elements that do not divide among the ranks.
        seed: with the epoch, becomes TensorFlow's global seed.
        rank, world_size, group: as for `TFRecordShards`.
    """

    def __init__(
        self,
        source: Any,
        *,
        then: Callable[[Any], Any] | None = None,
        remainder: str = "repeat",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
    ) -> None:
        require_choice("remainder", remainder, ("repeat", "drop", "uneven"))
        if not callable(source):
            _require_dataset(source, "source")
        self._source = source
        self._then = then
        self._remainder = remainder
        self._seed = require_int("seed", seed)
        super().__init__(Placement(rank, world_size, group))

    def __iter__(self) -> Iterator[Any]:
        return self._elements(CountedPass(self._epochs))

    def _elements(self, counted: CountedPass) -> Iterator[Any]:
        rank = counted.topology.rank
        world_size = counted.topology.world_size
        epoch = counted.start.next.epoch
        refuse_sharding_again(world_size)
        tf = import_tensorflow()
        worker = get_worker_info()
        worker_id = worker.id if worker else 0
        num_workers = worker.num_workers if worker else 1
        is_built = not callable(self._source)
        with on_cpu():
            # All processes build the source under one seed, so that they see one order.
            _set_seed(derive_key(ORDER, self._seed, epoch))
            source = self._source if is_built else _require_dataset(self._source(), "source()")
            is_shuffled = world_size * num_workers > 1 and _check_order(source, is_built)
            counted.prepare(self._claim(epoch, is_shuffled) if world_size > 1 else None)
            share = _share_of_rank(source, rank, world_size, self._remainder)
            share = share.shard(num_workers, worker_id)
            _set_seed(derive_key(AUGMENTATION, self._seed, epoch, rank, worker_id))
            if self._then:
                share = _require_dataset(self._then(share), "then()")
            options = tf.data.Options()
            options.deterministic = True
            elements = iter(share.with_options(options))
        for element in elements:
            counted.count()
            yield tf.nest.map_structure(_to_torch, element)
        counted.end()

    def _claim(self, epoch: int, is_shuffled: bool) -> Claim:
        settings: dict[str, Any] = {"remainder": self._remainder}
        if not is_shuffled:
            return Claim(settings, {})
        return Claim.of({**settings, "seed": self._seed}, {"epoch": epoch})


def _set_seed(key: np.uint64) -> None:
    import_tensorflow().random.set_seed(int(key) % 2**31)


def _require_dataset(dataset: object, name: str) -> Any:
    if not isinstance(dataset, import_tensorflow().data.Dataset):
        raise ArgumentError(f"{name} must be a tf.data.Dataset, not {type(dataset).__name__}")
    return dataset


def _share_of_rank(source: Any, rank: int, world_size: int, remainder: str) -> Any:
    """Return a rank's elements. Unless `remainder` is "uneven", all ranks get equally many."""
    if world_size == 1 or remainder == "uneven":
        return source.shard(world_size, rank)
    tf = import_tensorflow()

    def element_of_rank(numbers: Any, elements: Any) -> Any:
        # Repeating gives every rank an element from a last step that is short.
        return tf.data.Dataset.zip((numbers, elements)).repeat().skip(rank).take(1)

    # With their numbers, elements are pairs, whatever their own structure is.
    steps = source.enumerate().window(world_size, drop_remainder=remainder == "drop")
    return steps.flat_map(element_of_rank).map(lambda number, element: element)


def _check_order(source: object, is_built: bool) -> bool:
    """Refuse an order on which processes would disagree. Return whether it is random at all."""
    tf = import_tensorflow()
    try:
        variant = tf.data.experimental.to_variant(source)
        stored = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
        graph = tf.compat.v1.GraphDef.FromString(stored.numpy())
    except tf.errors.OpError as error:
        problem = f"cannot check that all ranks see one order: {error.message}"
        if is_built:
            raise ArgumentError(
                f"{problem}. Build all of the pipeline inside a function, and pass that."
            ) from None
        warnings.warn(problem, stacklevel=3)
        return False
    node_lists = [graph.node, *(function.node_def for function in graph.library.function)]
    are_shuffled = [_check_nodes(nodes, is_built) for nodes in node_lists]
    return any(are_shuffled)


def _check_nodes(nodes: Any, is_built: bool) -> bool:
    """Do as `_check_order` does, for the nodes of a graph or of one of its functions."""
    tf = import_tensorflow()
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    is_shuffled = False
    for node in nodes:
        if node.attr["deterministic"].s == b"false":
            raise ArgumentError(
                f"the pipeline's {node.op} has deterministic=False, so ranks and workers would "
                "repeat and miss elements. Drop that argument, or move the step to then=."
            )
        random_op = next((op for op in _SEED_INPUTS if node.op.startswith(op)), None)
        if random_op is None:
            continue
        seed_inputs = node.input[_SEED_INPUTS[random_op]]
        seeds = [constants.get(name.partition(":")[0]) for name in seed_inputs]
        # TensorFlow takes two constant seeds of 0 to mean "choose at random".
        is_seeded = any(seed is None or tf.make_ndarray(seed).any() for seed in seeds)
        # A built pipeline counts its own passes, so one peek would set the ranks apart.
        changes_each_pass = any(node.attr[name].b for name in _EACH_PASS_ATTRIBUTES)
        if not is_seeded or (is_built and changes_each_pass):
            raise ArgumentError(
                "the pipeline shuffles in a way on which ranks and workers could disagree, and "
                "so repeat and miss elements. Build all of it inside a function, and pass that."
            )
        is_shuffled = True
    return is_shuffled


def _to_torch(value: Any) -> Any:
    tf = import_tensorflow()
    if isinstance(value, tf.RaggedTensor):
        return Ragged(_to_torch(value.values), _to_torch(value.row_lengths()).long())
    if isinstance(value, tf.data.Dataset):
        return AtomicList(tf.nest.map_structure(_to_torch, step) for step in value)
    if isinstance(value, tf.SparseTensor):
        return _from_sparse(value)
    if value is None:
        return None
    if value.dtype == tf.string:
        return AtomicList(value.numpy().tolist()) if value.shape.rank else value.numpy()
    array = np.array(value.numpy())
    dtype = value.dtype.name
    if dtype == "bfloat16":
        array = array.view(np.int16)  # `to_tensors` takes its bits.
    return to_tensors(TensorSpec(dtype), [array])[0]


def _from_sparse(value: Any) -> Any:
    tf = import_tensorflow()
    if value.dtype == tf.string:  # torch has no sparse strings.
        return _to_torch(tf.sparse.to_dense(value))
    indices = _to_torch(value.indices).T
    shape = value.dense_shape.numpy().tolist()
    return torch.sparse_coo_tensor(indices, _to_torch(value.values), shape, check_invariants=True)
