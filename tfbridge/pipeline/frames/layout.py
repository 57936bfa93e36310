"""The arrays that hold a batch of frames, and what users get from them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, storage_dtype
from tfbridge.batches.assembly import tensors_of
from tfbridge.batches.collation import Loose, Whole
from tfbridge.errors import ArgumentError, FeatureError, RowError
from tfbridge.features.fields import Form
from tfbridge.pipeline.frames.pictures import Treatment
from tfbridge.pipeline.frames.windows import Shown
from tfbridge.plan.schedule import Slots
from tfbridge.tfds.info import Shape

EPISODE_INDEX, FRAME_INDEX, GOAL_INDEX = "episode_index", "frame_index", "goal_index"
PAD = "_is_pad"


class Output(NamedTuple):
    """One array of a batch. A frame has values of `dtype` and `shape`, in the axes of a `window`.

    A key that is a list of views has an output for each `view`.
    """

    name: str
    view: int | None
    window: tuple[int, ...]
    dtype: str
    shape: Shape

    @property
    def is_text(self) -> bool:
        return self.dtype in ("bytes", "str")

    @property
    def holds_objects(self) -> bool:
        return self.is_text or None in self.shape

    @property
    def held(self) -> tuple[tuple[Any, ...], str]:
        """The shape of one frame's part of the array, and its dtype."""
        if self.holds_objects:
            return self.window, "object"
        return (*self.window, *self.shape), storage_dtype(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} of the shape {(*self.window, *self.shape)}"


class Layout(NamedTuple):
    """The `outputs`, sorted so that datasets with the same keys agree; and the keys' own order."""

    outputs: tuple[Output, ...]
    names: tuple[str, ...]

    @classmethod
    def of(
        cls, shown: Sequence[Shown], treatments: Mapping[str, Treatment], normalized: Iterable[str]
    ) -> Layout:
        outputs, floats = [], set(normalized)
        for own in shown:
            treatment, window = treatments[own.key], own.offsets.shape
            dtype = "float32" if own.key in floats else treatment.key.dtype
            outputs += _views(own, treatment) or [
                Output(own.name, None, window, dtype, treatment.key.shape)
            ]
            if own.is_windowed or treatment.is_optional:
                outputs.append(Output(own.name + PAD, None, window, "bool", ()))
        indexes = [EPISODE_INDEX, FRAME_INDEX, *[GOAL_INDEX] * any(own.is_goal for own in shown)]
        outputs += [Output(name, None, (), "int64", ()) for name in indexes]
        names = [own.name for own in outputs if not own.view]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ArgumentError(
                f"the steps have a key {twice!r}, and Frames adds one of that name. Rename it in "
                "the episode function, or leave it out with features=."
            )
        return cls(tuple(sorted(outputs, key=lambda own: (own.name, own.view))), tuple(names))

    def places(self, name: str) -> list[int]:
        """The numbers of a key's outputs."""
        return [number for number, own in enumerate(self.outputs) if own.name == name]

    def assembled(self, values: Sequence[Any]) -> dict[str, Any]:
        """A frame or a batch, from a value for each output."""
        item: dict[str, Any] = {name: [] for name in self.names}
        for output, value in zip(self.outputs, values):
            item[output.name] = value if output.view is None else [*item[output.name], value]
        return item


class FrameArrays(NamedTuple):
    """A `Decoded` of frames: an array for each output of the `layout`."""

    slots: Slots
    layout: Layout
    arrays: list[Array]

    def batch(self) -> Any:
        return self.layout.assembled(list(map(_batch, self.layout.outputs, self.arrays)))

    def examples(self) -> Iterable[Any]:
        columns = map(_each, self.layout.outputs, self.arrays)
        return [self.layout.assembled(values) for values in zip(*columns)]


def require_alike(layouts: Sequence[Any]) -> None:
    """Raise if these traits' layouts are all of frames, and cannot share a batch."""
    if not all(isinstance(own, frozenset) for own in layouts):
        return
    for number, layout in enumerate(layouts):
        if odd := layout ^ layouts[0]:
            name = min(own.name for own in odd)
            first, other = (
                next((str(own) for own in outputs if own.name == name), "absent")
                for outputs in (layouts[0], layout)
            )
            raise ArgumentError(
                f"the key {name!r} is {first} in dataset 0, and {other} in dataset {number}. Make "
                "them alike with episode=, windows= and resize=. For a camera that one lacks, give "
                "both optional_images=."
            )


def _views(shown: Shown, treatment: Treatment) -> list[Output]:
    return [
        Output(shown.name, n if treatment.has_views else None, shown.offsets.shape, *own.form)
        for n, own in enumerate(treatment.views)
    ]


def _batch(output: Output, array: Array) -> Any:
    if not output.holds_objects:
        return tensors_of(Form(output.dtype), [array])[0]
    is_flat = output.is_text and not (output.window or output.shape)
    return (list if is_flat else Whole)(_each(output, array))


def _each(output: Output, array: Array) -> list[Any]:
    """Each frame's value."""
    frames = [array[row, ...] for row in range(len(array))]
    if not output.holds_objects:
        return tensors_of(Form(output.dtype), frames)
    if output.is_text:
        texts = (_listed(own) for own in frames)
        return [Whole(own) if isinstance(own, list) else own for own in texts]
    stacked = [_stacked(output, row, own) for row, own in enumerate(frames)]
    return [own.as_subclass(Loose) for own in tensors_of(Form(output.dtype), stacked)]


def _listed(value: Any) -> Any:
    """Texts in arrays, which may hold arrays, as nested lists."""
    while isinstance(value, np.ndarray):
        value = value.tolist()
    return list(map(_listed, value)) if isinstance(value, list) else value


def _stacked(output: Output, row: int, window: Array) -> Array:
    values = window.ravel().tolist()
    if len(shapes := {value.shape for value in values}) > 1:
        problem = (
            f"key {output.name!r}: expected one shape throughout a window, found {min(shapes)} and "
            f"{max(shapes)}. Give it a size with resize=, or no window."
        )
        raise RowError(row, FeatureError(problem))
    stacked = np.stack(values).view(storage_dtype(output.dtype))  # Kernels give the bits.
    return stacked.reshape(*window.shape, *values[0].shape)
