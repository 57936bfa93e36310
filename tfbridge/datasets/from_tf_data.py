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
_ADVANCING = "reshuffle", "rerandomize"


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
        self._source, self._then, self._remainder = source, then, remainder
        self._seed = require_int("seed", seed)
        super().__init__(Placement(rank, world_size, group))

    def __iter__(self) -> Iterator[Any]:
        return self._elements(CountedPass(self._epochs))

    def _elements(self, counted: CountedPass) -> Iterator[Any]:
        rank, world_size, *_ = counted.topology
        epoch = counted.start.next.epoch
        refuse_sharding_again(world_size)
        worker, tf = get_worker_info(), import_tensorflow()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        is_built = not callable(self._source)
        with on_cpu():
            tf.random.set_seed(int(derive_key(ORDER, self._seed, epoch)) % 2**31)
            source = self._source if is_built else _require_dataset(self._source(), "source()")
            is_shuffled = world_size * workers > 1 and _check_order(source, is_built)
            counted.prepare(self._claim(epoch, is_shuffled) if world_size > 1 else None)
            share = _share(source, rank, world_size, self._remainder).shard(workers, number)
            key = derive_key(AUGMENTATION, self._seed, epoch, rank, number)
            tf.random.set_seed(int(key) % 2**31)
            share = _require_dataset(self._then(share), "then()") if self._then else share
            options = tf.data.Options()
            options.deterministic = True
            elements = iter(share.with_options(options))
        for element in elements:
            counted.count()
            yield tf.nest.map_structure(_converted, element)
        counted.end()

    def _claim(self, epoch: int, is_shuffled: bool) -> Claim:
        settings: dict[str, Any] = {"remainder": self._remainder}
        if not is_shuffled:
            return Claim(settings, {})
        return Claim.of({**settings, "seed": self._seed}, {"epoch": epoch})


def _require_dataset(dataset: Any, name: str) -> Any:
    if not isinstance(dataset, import_tensorflow().data.Dataset):
        raise ArgumentError(f"{name} must be a tf.data.Dataset, not {type(dataset).__name__}")
    return dataset


def _share(source: Any, rank: int, world_size: int, remainder: str) -> Any:
    if world_size == 1 or remainder == "uneven":
        return source.shard(world_size, rank)
    zipped = import_tensorflow().data.Dataset.zip
    # In pairs, so that every element has the same outer structure.
    steps = source.enumerate().window(world_size, drop_remainder=remainder == "drop")
    own = steps.flat_map(lambda *pair: zipped(pair).repeat().skip(rank).take(1))
    return own.map(lambda _, element: element)


def _check_order(source: Any, is_built: bool) -> bool:
    """Refuse an order on which processes would disagree, and say whether it is random at all."""
    tf, is_shuffled = import_tensorflow(), False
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
    for nodes in graph.node, *(function.node_def for function in graph.library.function):
        constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
        for node in nodes:
            if node.attr["deterministic"].s == b"false":
                raise ArgumentError(
                    f"the pipeline's {node.op} has deterministic=False, so ranks and workers would "
                    "repeat and miss elements. Drop that argument, or move the step to then=."
                )
            places = next((at for op, at in _SEED_INPUTS.items() if node.op.startswith(op)), None)
            if places is None:
                continue
            seeds = [constants.get(name.partition(":")[0]) for name in node.input[places]]
            is_seeded = any(seed is None or tf.make_ndarray(seed).any() for seed in seeds)
            # A built pipeline counts its own passes, so one peek would set the ranks apart.
            advances = any(node.attr[f"{verb}_each_iteration"].b for verb in _ADVANCING)
            if not is_seeded or (is_built and advances):
                raise ArgumentError(
                    "the pipeline shuffles in a way on which ranks and workers could disagree, and "
                    "so repeat and miss elements. Build all of it inside a function, and pass that."
                )
            is_shuffled = True
    return is_shuffled


def _converted(value: Any) -> Any:
    tf = import_tensorflow()
    if isinstance(value, tf.RaggedTensor):
        return Ragged(_converted(value.values), _converted(value.row_lengths()).long())
    if isinstance(value, tf.data.Dataset):
        return AtomicList(tf.nest.map_structure(_converted, step) for step in value)
    if isinstance(value, tf.SparseTensor):
        return _from_sparse(value)
    if value is None:
        return None
    if value.dtype == tf.string:
        return AtomicList(value.numpy().tolist()) if value.shape.rank else value.numpy()
    array = np.array(value.numpy())
    dtype = value.dtype.name
    return to_tensors(TensorSpec(dtype), [array.view(np.int16) if dtype == "bfloat16" else array])[
        0
    ]


def _from_sparse(value: Any) -> Any:
    tf = import_tensorflow()
    if value.dtype == tf.string:  # torch has no sparse strings.
        return _converted(tf.sparse.to_dense(value))
    indices, shape = _converted(value.indices).T, value.dense_shape.numpy().tolist()
    return torch.sparse_coo_tensor(indices, _converted(value.values), shape, check_invariants=True)
