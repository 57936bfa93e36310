"""Handing a dataset's stream to other frameworks: as NumPy arrays, and as a tf.data.Dataset."""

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
    """Make one pass over `source`, a dataset or loader, with arrays in place of its tensors.

    The arrays share the tensors' memory. A `Ragged` holds arrays too. bfloat16 and float8, which
    NumPy lacks, become float32.
    """
    for item in source:
        yield map_leaves(_to_array, item)


def as_tf_dataset(source: PlannedDataset | Loader) -> Any:
    """Return this rank's stream as a `tf.data.Dataset`. Each iteration is one pass of `source`."""
    tf = import_tensorflow()
    dataset = source.dataset if isinstance(source, Loader) else source
    if not isinstance(dataset, PlannedDataset):
        raise ArgumentError(f"expected a tfbridge dataset or Loader, not {type(source).__name__}")
    pipeline = pipeline_of(dataset)
    pipeline.refuse_device_stages()
    stream = tf.data.Dataset.from_generator(
        lambda: map(_to_tensorflow, source),
        output_signature=_signature(_first_item(pipeline), pipeline),
    )
    # A resumed Loader's first pass is shorter, and so is one that leaves damaged records out.
    may_leave_out = pipeline.skip_log and pipeline.batching.remainder == "uneven"
    if source is dataset and not may_leave_out:
        stream = stream.apply(tf.data.experimental.assert_cardinality(len(dataset)))
    options = tf.data.Options()
    # The stream is sharded already.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return stream.with_options(options)


def _first_item(pipeline: Pipeline) -> object:
    """Return an item to learn the structure from. No epoch of the dataset is used up."""
    schedule = pipeline.schedule(Topology(rank=0, world_size=1, cores=1))
    plan = pipeline.order.plan(schedule, 0)
    with contextlib.closing(run_pass(pipeline, plan, cores=1)) as items:
        return next(item for item in items if type(item) is not SkippedStep)


def _to_array(leaf: object) -> object:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.dtype in LACKED_BY_NUMPY:
        leaf = leaf.to(torch.complex64 if leaf.is_complex() else torch.float32)
    return leaf.numpy(force=True)


def _is_string_tensor(item: object) -> bool:
    """Return whether an item becomes one tensor of strings. Raise if it cannot become any."""
    holds_only_strings = _holds_only_strings(item)
    if isinstance(item, (AtomicList, ListRow)) and not holds_only_strings:
        raise ArgumentError(
            "tf.data cannot hold a list of episodes or of tensors of different shapes. Make one "
            "tensor of them in a transform, or leave batch_size out."
        )
    return holds_only_strings


def _holds_only_strings(item: object) -> bool:
    if isinstance(item, list):
        return all(map(_holds_only_strings, item))
    return isinstance(item, (bytes, str))


def _to_tensorflow(item: Any) -> Any:
    tf = import_tensorflow()
    if isinstance(item, Ragged):
        values = _to_tensorflow(item.values)
        return tf.RaggedTensor.from_row_lengths(values, _to_array(item.lengths))
    if _is_string_tensor(item):
        return tf.constant(list(item) if isinstance(item, list) else item, tf.string)
    if isinstance(item, Mapping):
        return {key: _to_tensorflow(value) for key, value in item.items()}
    if isinstance(item, (list, tuple)):
        return tuple(map(_to_tensorflow, item))
    if getattr(item, "dtype", None) is torch.bfloat16:
        return np.asarray(_to_array(item), tf.bfloat16.as_numpy_dtype)
    return np.asarray(_to_array(item))


def _signature(item: object, pipeline: Pipeline) -> object:
    """Return the TensorFlow spec of an item. It states only sizes that cannot change."""
    tf = import_tensorflow()
    if isinstance(item, Mapping):
        return {key: _signature(value, pipeline) for key, value in item.items()}
    if isinstance(item, (list, tuple)) and not _is_string_tensor(item):
        return tuple(_signature(value, pipeline) for value in item)
    value = _to_tensorflow(item)
    shape = list(value.shape)
    if isinstance(item, VariableSizeTensor) or not _has_fixed_shapes(pipeline):
        shape = [None] * len(shape)
    if isinstance(item, Ragged):
        num_ragged_axes = value.ragged_rank + 1
        shape[:num_ragged_axes] = [None] * num_ragged_axes
        return tf.RaggedTensorSpec(shape, value.dtype, value.ragged_rank)
    if isinstance(item, list) and not item:  # An empty list does not show how deep it is nested.
        return tf.TensorSpec(None, value.dtype)
    batching = pipeline.batching
    last_batch_may_be_short = batching.size and batching.remainder not in ("drop", "mask")
    if shape and (last_batch_may_be_short or isinstance(item, (Row, ListRow))):
        shape[0] = None
    return tf.TensorSpec(shape, value.dtype)


def _has_fixed_shapes(pipeline: Pipeline) -> bool:
    runs_user_code = pipeline.stages or pipeline.batching.collate_fn
    return pipeline.decoder.output.has_fixed_shapes and not runs_user_code
