"""Our stream for other frameworks: as NumPy, and as a tf.data.Dataset."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tfbridge.batches.dtypes import LACKED_BY_NUMPY
from tfbridge.batches.markers import ListRow, Row, VariableSizeTensor
from tfbridge.batches.nesting import AtomicList, map_leaves
from tfbridge.batches.ragged import Ragged
from tfbridge.datasets.base import PlannedDataset, pipeline_of
from tfbridge.datasets.loader import Loader
from tfbridge.distributed.topology import Topology
from tfbridge.errors import ArgumentError
from tfbridge.host.tensorflow_runtime import import_tensorflow
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.runner import run_pass
from tfbridge.pipeline.stages import SkippedStep


def as_numpy(source: Iterable[Any]) -> Iterator[Any]:
    """One pass over `source`, a dataset or loader, with arrays that share the tensors' memory.

    A `Ragged` holds arrays too. bfloat16 and float8, which NumPy lacks, become float32.
    """
    for item in source:
        yield map_leaves(_array, item)


def as_tf_dataset(source: PlannedDataset | Loader) -> Any:
    """This rank's stream as a `tf.data.Dataset`. Each iteration is one pass of `source`."""
    tf, dataset = import_tensorflow(), source.dataset if isinstance(source, Loader) else source
    if not isinstance(dataset, PlannedDataset):
        raise ArgumentError(f"expected a tfbridge dataset or Loader, not {type(source).__name__}")
    pipeline = pipeline_of(dataset)
    pipeline.refuse_device_stages()
    plan = pipeline.order.plan(pipeline.schedule(Topology(0, 1, 1)), 0)
    with contextlib.closing(run_pass(pipeline, plan, cores=1)) as items:
        signature = _signature(next(own for own in items if type(own) is not SkippedStep), pipeline)
    stream = tf.data.Dataset.from_generator(
        lambda: map(_for_tensorflow, source), output_signature=signature
    )
    options = tf.data.Options()
    # It is sharded already.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    # A resumed Loader's first pass is shorter, and so is one that leaves damaged records out.
    if source is dataset and not (pipeline.skip_log and pipeline.batching.remainder == "uneven"):
        stream = stream.apply(tf.data.experimental.assert_cardinality(len(dataset)))
    return stream.with_options(options)


def _array(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.dtype in LACKED_BY_NUMPY:
        leaf = leaf.to(torch.complex64 if leaf.is_complex() else torch.float32)
    return leaf.numpy(force=True)


def _is_strings(item: Any) -> bool:
    if isinstance(item, (AtomicList, ListRow)) and not _holds_only_strings(item):
        raise ArgumentError(
            "tf.data cannot hold a list of episodes or of tensors of different shapes. Make one "
            "tensor of them in a transform, or leave batch_size out."
        )
    return isinstance(item, (bytes, str, list)) and _holds_only_strings(item)


def _holds_only_strings(item: Any) -> bool:
    is_list = isinstance(item, list)
    return all(map(_holds_only_strings, item)) if is_list else isinstance(item, (bytes, str))


def _for_tensorflow(item: Any) -> Any:
    tf = import_tensorflow()
    if isinstance(item, Ragged):
        return tf.RaggedTensor.from_row_lengths(_for_tensorflow(item.values), _array(item.lengths))
    if _is_strings(item):
        return tf.constant(list(item) if isinstance(item, list) else item, tf.string)
    if isinstance(item, Mapping):
        return {key: _for_tensorflow(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return tuple(map(_for_tensorflow, item))
    is_bfloat16 = getattr(item, "dtype", None) is torch.bfloat16
    return np.asarray(_array(item), tf.bfloat16.as_numpy_dtype if is_bfloat16 else None)


def _signature(item: Any, pipeline: Pipeline) -> Any:
    """The TensorFlow spec of an item. A size is stated only where no record can change it."""
    tf = import_tensorflow()
    if isinstance(item, Mapping):
        return {key: _signature(value, pipeline) for key, value in item.items()}
    if isinstance(item, (list, tuple)) and not _is_strings(item):
        return tuple(_signature(value, pipeline) for value in item)
    value = _for_tensorflow(item)
    is_changed = pipeline.batching.collate_fn or pipeline.host_stages
    is_known = (
        pipeline.decoder_with_sample_stages().output.has_fixed_shapes
        and not is_changed
        and not isinstance(item, VariableSizeTensor)
    )
    shape = [size if is_known else None for size in value.shape]
    if isinstance(item, Ragged):
        inner = shape[value.ragged_rank + 1 :]
        outer = [None] * (value.ragged_rank + 1)
        return tf.RaggedTensorSpec(outer + inner, value.dtype, value.ragged_rank)
    is_full = pipeline.batching.remainder in ("drop", "mask")
    if shape and (isinstance(item, (Row, ListRow)) or (pipeline.batching.size and not is_full)):
        shape[0] = None
    return tf.TensorSpec(None if isinstance(item, list) and not item else shape, value.dtype)
