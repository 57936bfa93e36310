"""The decoder of `Clips`. It treats the chosen frames as images that have their clip's seed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from tfbridge.arrays import Array, Ints, UInts, run_bounds
from tfbridge.batches.seeding import SeededFunction
from tfbridge.errors import InvalidSample, RowError, UndecodableImage, prefix_message
from tfbridge.features.fields import Field
from tfbridge.images.augment.augmenter import Augmenter
from tfbridge.images.augment.decoder import ImagesDecoder, Item, PythonSteps, annotations_in
from tfbridge.images.augment.outputs import ImageOutput
from tfbridge.images.clips.frames import ClipShape
from tfbridge.images.codecs.metadata import read_metadata, read_orientation
from tfbridge.images.features import decode_each, name_feature_in_errors
from tfbridge.pipeline.outputs import ArraySpec
from tfbridge.pipeline.protocols import JobLimits
from tfbridge.plan.schedule import BatchIndices

_MAX_SEED = 1 << 62
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"


@dataclass(frozen=True)
class ClipsDecoder(ImagesDecoder):
    """An `ImagesDecoder` whose views are clips. Its leaf "image" is a `FramesLeaf`."""

    shape: ClipShape

    min_chunk_samples = 1
    job_limits = JobLimits(decodes_images=True, max_samples=2)

    def view_specs(self) -> list[ArraySpec]:
        frames = self.shape.frames
        return [ArraySpec("view", view.dtype, (frames, *view.shape)) for view in self.views]

    def is_random(self) -> bool:
        return self.shape.train or super().is_random()

    def python_steps(self) -> Callable[[Item], Item]:
        return _PythonStepsOnFrames(self.views, self.options.has_view_list, self.has_metadata)

    def tree_to_cache(self) -> None:
        """Have a cache keep the records, as most frames are not needed in an epoch."""
        return None

    def working_bytes(self, indices: BatchIndices, chunks: list[range]) -> int:
        return 2 * max(indices.num_bytes, 1)  # Only one frame at a time becomes pixels.

    def variable_size_bytes(self, indices: BatchIndices) -> int:
        resized_bytes = sum(view.typical_bytes for view in self.views if view.has_variable_size)
        clip_bytes = resized_bytes * self.shape.frames * indices.num_rows
        return clip_bytes or super().variable_size_bytes(indices)

    def fill(
        self, augmenter: Augmenter, arrays: list[Array], fields: Mapping[str, Field], seeds: UInts
    ) -> None:
        self.fill_labels(arrays, fields)
        spans, (lengths,), data = fields["image"]
        numbers = self.shape.choose(lengths, seeds)
        chosen = Field(spans[(numbers + run_bounds(lengths)[:-1, None]).ravel()], (), data)
        has_label = self.keys.label is not None
        clip_arrays = arrays[:-1] if has_label else arrays
        frame_arrays = list(map(self._array_of_frames, clip_arrays))
        with name_feature_in_errors(self.keys.image):
            sizes = self._fill_frames(augmenter, frame_arrays, chosen, numbers, seeds)
            _require_one_size(sizes.reshape(*numbers.shape, 2), numbers)
        for position, (clips, frames) in enumerate(zip(clip_arrays, frame_arrays)):
            if clips.dtype.hasobject:
                for row, clip_frames in enumerate(frames.reshape(numbers.shape)):
                    is_view = position < len(self.views)  # The others are alike for all frames.
                    clips[row] = np.stack(clip_frames.tolist()) if is_view else clip_frames[0]

    def _array_of_frames(self, clips: Array) -> Array:
        """Return an array with a row for each frame. It is a view, unless `clips` has objects."""
        if clips.dtype.hasobject:
            return np.empty(len(clips) * self.shape.frames, object)
        return clips.reshape(-1, *clips.shape[2:])

    def _fill_frames(
        self, augmenter: Augmenter, arrays: list[Array], chosen: Field, numbers: Ints, seeds: UInts
    ) -> Ints:
        """Fill arrays with a row for each chosen frame, and return the stored sizes of those."""
        frames = self.shape.frames
        fields = {"image": chosen}
        first_frames = chosen._replace(values=chosen.values[::frames])
        if self.has_metadata:
            fields["metadata"] = Field(decode_each(read_metadata, first_frames).repeat(frames))
        if any(view.transform.turns_upright for view in self.views):
            orientations = decode_each(read_orientation, first_frames)
            fields["orientation"] = Field(orientations.repeat(frames))
        draws = augmenter.new_draws(seeds.repeat(frames), annotations_in(fields, numbers.size))
        try:
            self.fill_views(augmenter, arrays, fields, draws)
        except RowError as failure:
            start, stop = chosen.values[failure.row]
            if isinstance(failure.error, UndecodableImage) and _is_video(chosen.data[start:stop]):
                failure.error.set_advice("It is a video file: store each frame as a JPEG or PNG.")
            error = prefix_message(failure.error, f"frame {numbers.flat[failure.row]}")
            raise RowError(failure.row // frames, error) from None
        return draws.sizes


def _is_video(data: memoryview) -> bool:
    start = bytes(data[:12])
    return start[4:8] == b"ftyp" or start[:4] == _MATROSKA_MAGIC or start[8:] == b"AVI "


def _require_one_size(sizes: Ints, numbers: Ints) -> None:
    """Raise for a clip whose frames differ in size, as one draw cannot suit them all."""
    differs = (sizes != sizes[:, :1]).any(axis=2)
    if differs.any():
        row, place = np.argwhere(differs)[0].tolist()
        found = [
            f"{sizes[row, i, 0]} x {sizes[row, i, 1]} in frame {numbers[row, i]}"
            for i in (0, place)
        ]
        problem = f"expected frames of one size, found {' and '.join(found)}. Write them alike."
        raise RowError(row, InvalidSample(problem))


@dataclass(frozen=True)
class _PythonStepsOnFrames(PythonSteps):
    """Applies the steps that have no kernel to each frame of a clip, with the same draws."""

    def apply(self, view: ImageOutput, image: Any, metadata: bytes) -> Any:
        if not view.transform.python_steps:
            return image
        seed = int(torch.randint(_MAX_SEED, (), device="cpu"))
        apply_steps = SeededFunction(functools.partial(view.apply_python_steps, metadata=metadata))
        return default_collate([apply_steps(seed, frame) for frame in image])
