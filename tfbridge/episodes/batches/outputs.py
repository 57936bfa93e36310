"""The arrays that hold a batch of frames, and the dicts that users get from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfbridge.arrays import Array, storage_dtype
from tfbridge.batches.assembly import to_tensors
from tfbridge.batches.markers import VariableSizeTensor
from tfbridge.batches.nesting import AtomicList
from tfbridge.episodes.batches.image_options import ImageOptions
from tfbridge.episodes.batches.windows import WindowSpec
from tfbridge.errors import ArgumentError, FeatureError, RowError
from tfbridge.features.fields import TensorSpec
from tfbridge.pipeline.outputs import ArraySpec, Assembler, DecodedBatch, OutputSpec, Randomness

EPISODE_INDEX = "episode_index"
FRAME_INDEX = "frame_index"
GOAL_INDEX = "goal_index"
PAD_SUFFIX = "_is_pad"


def frame_output(
    windows: Sequence[WindowSpec], options: Mapping[str, ImageOptions], normalized: Collection[str]
) -> OutputSpec:
    """Describe a batch of frames. A key that is a list of views has an array for each view."""
    arrays = []
    names = []  # Each key of a frame, in the order in which users see them.
    for window in windows:
        key_options = options[window.key]
        arrays += _value_arrays(window, key_options, window.key in normalized)
        names.append(window.name)
        if window.is_windowed or key_options.is_optional:
            arrays.append(ArraySpec(window.name + PAD_SUFFIX, "bool", (), window.offsets.shape))
            names.append(window.name + PAD_SUFFIX)
    index_names = [EPISODE_INDEX, FRAME_INDEX]
    if any(window.is_goal for window in windows):
        index_names.append(GOAL_INDEX)
    arrays += [ArraySpec(name, "int64") for name in index_names]
    names += index_names
    _require_distinct(names)
    view_lists = frozenset(window.name for window in windows if options[window.key].has_view_list)
    return OutputSpec(
        FrameAssembler(view_lists, tuple(names)),
        # Sorted, so that datasets with the same keys in another order can be mixed.
        tuple(sorted(arrays, key=lambda spec: spec.name)),
        has_fixed_shapes=not any(None in spec.shape for spec in arrays),
        randomness=Randomness.SEEDS,
    )


def _value_arrays(
    window: WindowSpec, options: ImageOptions, is_normalized: bool
) -> list[ArraySpec]:
    axes = window.offsets.shape
    if options.views:
        return [ArraySpec(window.name, view.dtype, view.shape, axes) for view in options.views]
    dtype = "float32" if is_normalized else options.spec.dtype
    return [ArraySpec(window.name, dtype, options.spec.shape, axes)]


def _require_distinct(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ArgumentError(
                f"the steps have a key {name!r}, and Frames adds one of that name. Rename it in "
                "the episode function, or leave it out with features=."
            )


@dataclass(frozen=True)
class FrameAssembler(Assembler):
    """Makes dicts with these `names`. The value of each name in `view_lists` is a list of views."""

    view_lists: frozenset[str]
    names: tuple[str, ...] = field(compare=False)

    def make_batch(self, decoded: DecodedBatch) -> dict[str, Any]:
        specs = decoded.output.arrays
        return self._make_dict(specs, map(_batch_value, specs, decoded.values))

    def make_samples(self, decoded: DecodedBatch) -> Iterable[Any]:
        specs = decoded.output.arrays
        columns = map(_frame_values, specs, decoded.values)
        return [self._make_dict(specs, values) for values in zip(*columns)]

    def require_mixable(self, outputs: Sequence[OutputSpec], is_batched: bool) -> None:
        are_frames = all(isinstance(output.assembler, FrameAssembler) for output in outputs)
        if not (is_batched and are_frames):
            return
        first, *others = map(_describe_keys, outputs)
        for number, other in enumerate(others, 1):
            for name in sorted(first.keys() | other.keys()):
                if first.get(name) != other.get(name):
                    raise ArgumentError(
                        f"the key {name!r} is {first.get(name, 'absent')} in dataset 0, and "
                        f"{other.get(name, 'absent')} in dataset {number}. Make them alike with "
                        "episode=, windows= and resize=. For a camera that one lacks, give both "
                        "optional_images=."
                    )

    def _make_dict(self, specs: Sequence[ArraySpec], values: Iterable[Any]) -> dict[str, Any]:
        item: dict[str, Any] = {name: [] for name in self.names}
        for spec, value in zip(specs, values):
            if spec.name in self.view_lists:
                item[spec.name].append(value)
            else:
                item[spec.name] = value
        return item


def _describe_keys(output: OutputSpec) -> dict[str, str]:
    """Say what each key of a frame holds."""
    assert isinstance(output.assembler, FrameAssembler)
    descriptions: dict[str, str] = {}
    for spec in output.arrays:
        description = f"{spec.dtype} of the shape {(*spec.window, *spec.shape)}"
        if spec.name in descriptions:
            description = f"{descriptions[spec.name]} and {description}"
        elif spec.name in output.assembler.view_lists:
            description = f"a list of {description}"
        descriptions[spec.name] = description
    return descriptions


def _is_text(spec: ArraySpec) -> bool:
    return spec.dtype in ("bytes", "str")


def _batch_value(spec: ArraySpec, array: Array) -> Any:
    if not spec.holds_objects:
        return to_tensors(TensorSpec(spec.dtype), [array])[0]
    values = _frame_values(spec, array)
    is_one_text_per_frame = _is_text(spec) and not (spec.window or spec.shape)
    return values if is_one_text_per_frame else AtomicList(values)


def _frame_values(spec: ArraySpec, array: Array) -> list[Any]:
    """Return each frame's value."""
    frames = [array[row, ...] for row in range(len(array))]
    if not spec.holds_objects:
        return to_tensors(TensorSpec(spec.dtype), frames)
    if _is_text(spec):
        texts = map(_as_nested_lists, frames)
        return [AtomicList(text) if isinstance(text, list) else text for text in texts]
    stacked = [_stack_window(spec, row, window) for row, window in enumerate(frames)]
    tensors = to_tensors(TensorSpec(spec.dtype), stacked)
    return [tensor.as_subclass(VariableSizeTensor) for tensor in tensors]


def _as_nested_lists(value: Any) -> Any:
    """Return an array of texts, whose elements may be arrays too, as nested lists."""
    while isinstance(value, np.ndarray):
        value = value.tolist()
    return list(map(_as_nested_lists, value)) if isinstance(value, list) else value


def _stack_window(spec: ArraySpec, row: int, window: Array) -> Array:
    """Return the arrays in one frame's window as one array."""
    values = window.ravel().tolist()
    shapes = {value.shape for value in values}
    if len(shapes) > 1:
        problem = (
            f"key {spec.name!r}: expected one shape throughout a window, found {min(shapes)} and "
            f"{max(shapes)}. Give it a size with resize=, or no window."
        )
        raise RowError(row, FeatureError(problem))
    stacked = np.stack(values).view(storage_dtype(spec.dtype))  # Kernels give the bits.
    return stacked.reshape(*window.shape, *values[0].shape)
