"""Compiling a whole transform into a program for the kernels, and the steps left to Python."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tfbridge.errors import ArgumentError
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import UPRIGHT, Code, moves_at_random

# Importing these registers their readers.
from tfbridge.images.augment.reading import (  # noqa: F401
    boxes,
    colour,
    erasing,
    geometry,
    open_clip,
    policies,
    timm_policies,
    warps,
)
from tfbridge.images.augment.reading.equivalents import suggest_steps
from tfbridge.images.augment.reading.image_state import ImageState, Size, UnsupportedStep
from tfbridge.images.augment.reading.recognising import is_random_geometry
from tfbridge.images.augment.reading.steps import flatten_steps, read_step
from tfbridge.images.augment.reading.target_state import TargetKind, TargetState

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class CompiledTransform(NamedTuple):
    """A transform, divided into the part that kernels run and the part that is left to Python.

    Attributes:
        code: the program for the kernels.
        state: what is known about the image that the program leaves.
        python_steps: the first step that has no kernel, and all steps after it.
        reason: why that step has no kernel.
    """

    code: Code
    state: ImageState
    python_steps: list[Any]
    reason: str = ""

    @property
    def first_python_step(self) -> str:
        """The name of the first step that has no kernel."""
        step = self.python_steps[0]
        return getattr(step, "__name__", type(step).__name__)

    def python_warning(self, runner: str) -> str:
        """Return the warning that `runner`, such as "Images", leaves some steps to Python."""
        warning = (
            f"{runner} runs {self.first_python_step} and the steps after it in Python, because "
            f"{self.reason}. That is slower: put such a step as late as you can, or add DataLoader "
            "workers."
        )
        suggestion = suggest_steps(self.python_steps[0])
        return f"{warning} {suggestion}" if suggestion else warning

    @property
    def moves_at_random(self) -> bool:
        """Whether a step is known to crop, flip, warp or resize by chance."""
        return moves_at_random(self.code) or any(map(is_random_geometry, self.python_steps))

    @property
    def turns_upright(self) -> bool:
        """Whether the kernels need each image's EXIF orientation."""
        return self.code[:1] == [(UPRIGHT,)]

    def tables(self, dtype: torch.dtype | None) -> torch.Tensor:
        """Return the lookup tables for the output, as [tables, channels, entries] of `dtype`.

        The first has the value of each level. Each other has the noise of one erasing step.
        """
        levels = self.state.levels()
        tables = levels.new_zeros(1 + len(self.state.erasers), len(levels), op.TABLE_SIZE)
        tables[0, :, :256] = levels
        for table, eraser in zip(tables[1:], self.state.erasers):
            table[:] = eraser[:, 0]
        return tables.to(dtype or tables.dtype)


def compile_transform(
    transform: Any, size: Size | None = None, targets: Mapping[str, TargetKind] | None = None
) -> CompiledTransform:
    """Read a transform, for images of this size or of any, which have targets of these kinds."""
    code: Code = []
    state = ImageState(size, targets=TargetState(targets or {}))
    steps = list(flatten_steps(transform))
    for number, step in enumerate(steps):
        state_after = copy.copy(state)  # Reading a step changes it, even if that then fails.
        try:
            code += read_step(step, state_after)
        except UnsupportedStep as unknown:
            return CompiledTransform(code, state, steps[number:], str(unknown))
        state = state_after
        state.is_as_stored &= not (code or state.is_tensor)
    return CompiledTransform(code, state, [])


def encoding_of(tables: torch.Tensor, planar: bool) -> op.Encoding:
    """Return lookup tables as the kernels take them: the bits of each value, in a uint32."""
    item_size = tables.element_size()
    bits = tables.view(_INTEGERS_BY_SIZE[item_size]).numpy()
    return op.Encoding(bits.view(f"u{item_size}").astype(np.uint32), item_size, planar)


def snapshot_transforms(
    transforms: Sequence[Any], targets: Mapping[str, TargetKind] | None = None
) -> object:
    """Return a value that changes whenever an edit makes these transforms give other images."""
    snapshots = []
    for transform in transforms:
        compiled = compile_transform(transform, targets=targets)
        tables = encoding_of(compiled.tables(None), planar=True).tables.tobytes()
        python_steps = list(map(id, compiled.python_steps))
        snapshots.append((compiled.code, tables, compiled.state.targets, python_steps))
    return snapshots


def checked_transforms(argument: str, given: Any) -> list[Any]:
    """Return the transform of each view, from an argument that is one transform or a list."""
    transforms = list(given) if isinstance(given, (list, tuple)) else [given]
    are_functions = [callable(each) and not isinstance(each, type) for each in transforms]
    if not transforms or not all(are_functions):
        raise ArgumentError(
            f"{argument} must be a function of an image, such as Compose([...]) or "
            f"weights.transforms(), or a list of them for several views, not {given!r}"
        )
    return transforms
