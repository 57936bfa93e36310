"""The decoder of `Images` with targets.

How much memory an image's masks take is known only once its record is read. So instance masks have
a budget of their own, and those that do not fit wait until their batch is taken.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tfbridge.arrays import Array, Mask, UInts, run_bounds, split_runs
from tfbridge.batches.assembly import make_examples
from tfbridge.errors import CorruptRecordError, FeatureError, RowError
from tfbridge.features.fields import Field
from tfbridge.host.budget import ByteBudget
from tfbridge.host.prefetch import Job, run_now
from tfbridge.images.augment.augmenter import Augmenter
from tfbridge.images.augment.decoder import ImagesAssembler, ImagesDecoder, Item
from tfbridge.images.augment.draws import Annotations, DrawnView, Draws
from tfbridge.images.augment.outputs import ImageOutput
from tfbridge.images.augment.reading.target_state import MASK_KINDS, TargetKind, TargetState
from tfbridge.images.codecs.masks import load_mask_decoder
from tfbridge.images.decoder import FillImages
from tfbridge.images.features import name_feature_in_errors
from tfbridge.images.targets.batches import (
    CollateTargets,
    PythonStepsWithTargets,
    TargetsAssembler,
)
from tfbridge.images.targets.layout import TargetLayout
from tfbridge.images.targets.leaves import BoxesLeaf
from tfbridge.images.targets.masks import MaskFormat, PendingMasks
from tfbridge.images.targets.sizes import final_size
from tfbridge.pipeline.outputs import ArraySpec, Collate, DecodedBatch
from tfbridge.pipeline.protocols import JobLimits, MakeJob, PassContext, Reader
from tfbridge.plan.schedule import BatchIndices
from tfbridge.records.format.payloads import Payloads

# Instance masks get one share of `read_ahead`, and the rest of the jobs another. That leaves room
# for the masks that have had to wait, and for the threads' working memory.
_SHARES_OF_READ_AHEAD = 4


class _PassResources(NamedTuple):
    """What one pass fills its batches with."""

    augmenter: Augmenter
    decode_mask: Callable[[bytes], Array]
    mask_budget: ByteBudget


@dataclass(frozen=True)
class TargetsDecoder(ImagesDecoder):
    """An `ImagesDecoder` that has an array for each target of each view, in place of the labels."""

    layout: TargetLayout

    # These images are larger than a classifier's, and their batches smaller.
    min_chunk_samples = 2
    job_limits = JobLimits(decodes_images=True, max_samples=8)
    advice_for_wrong_dtype = (
        "name another key in the recipe. Masks reads image files, and a spec in targets= or keep= "
        "needs the dtype that is stored."
    )

    @property
    def has_masks(self) -> bool:
        return any(kind in MASK_KINDS for kind in self.layout.kinds.values())

    def label_specs(self) -> list[ArraySpec]:
        return [self._target_spec(view, name) for view in self.views for name in self.layout.kinds]

    def _target_spec(self, view: ImageOutput, name: str) -> ArraySpec:
        """Return an array that holds the masks of a whole batch if it can, or else objects."""
        state = view.transform.state
        is_stacked = self.layout.kinds[name] is TargetKind.MASK and not self.layout.per_object
        if is_stacked and state.size and state.targets.mask_dtype:
            return ArraySpec(name, state.targets.mask_dtype, state.size)
        return ArraySpec(name, "object")

    def assembler(self) -> ImagesAssembler:
        shared = vars(super().assembler())
        return TargetsAssembler(**shared, names=tuple(self.layout.kinds), collate=self._collate())

    def collate(self) -> Collate | None:
        return self._collate() if self.has_python_steps else None

    def _collate(self) -> CollateTargets:
        return CollateTargets(
            sizes=tuple(map(final_size, self.views)),
            has_objects=bool(self.layout.per_object),
            has_view_list=self.options.has_view_list,
            channels_last=self.options.channels_last,
        )

    def has_fixed_shapes(self) -> bool:
        forms = [
            leaf.form
            for name, leaf in self.layout.leaves.items()
            if self.layout.kinds[name] is not TargetKind.MASK
        ]
        has_lists = any(form.depth or form.has_variable_size for form in forms)
        return super().has_fixed_shapes() and not has_lists

    def variable_size_bytes(self, indices: BatchIndices) -> int:
        mask_bytes = 0
        for view in self.views:
            for name, kind in self.layout.kinds.items():
                if kind is TargetKind.MASK and self._target_spec(view, name).holds_objects:
                    item_size = np.dtype(view.transform.state.targets.mask_dtype or "u1").itemsize
                    mask_bytes += item_size * view.typical_pixels
        return super().variable_size_bytes(indices) + mask_bytes * indices.num_rows

    def python_steps(self) -> Callable[[Item], Item]:
        return PythonStepsWithTargets(
            self.views, self.options.has_view_list, self.has_metadata, self._collate()
        )

    def open(self, context: PassContext) -> MakeJob[Payloads]:
        if not self.has_masks:
            return super().open(context)
        has_instances = TargetKind.INSTANCE_MASKS in self.layout.kinds.values()
        shares = _SHARES_OF_READ_AHEAD if has_instances else 1
        make_job = super().open(context._replace(read_ahead=context.read_ahead // shares))
        take_masks = functools.partial(_take_masks, context.num_threads)

        def make_job_with_masks(reader: Reader[Payloads], indices: BatchIndices) -> Job:
            job = make_job(reader, indices).then(take_masks)
            return job._replace(size=shares * job.size)  # So that jobs fill only their share.

        return make_job_with_masks

    def load_fill(self, context: PassContext) -> FillImages:
        decode_mask = load_mask_decoder(self.parser.backend if self.has_masks else None)
        mask_budget = ByteBudget(context.read_ahead)
        resources = _PassResources(self.load_augmenter(), decode_mask, mask_budget)
        return functools.partial(self._fill_with_targets, resources)

    def _fill_with_targets(
        self,
        resources: _PassResources,
        arrays: list[Array],
        fields: Mapping[str, Field],
        seeds: UInts,
    ) -> None:
        target_fields = self.layout.checked_fields(fields)
        annotations = self._annotations(target_fields, len(seeds))
        draws = resources.augmenter.new_draws(seeds, annotations)
        with name_feature_in_errors(self.keys.image):
            self.fill_views(resources.augmenter, arrays, fields, draws)
        target_arrays = iter(arrays[-len(self.views) * len(target_fields) :])
        for view, drawn in zip(self.views, draws.views):
            state = view.transform.state.targets
            for (name, field), out in zip(target_fields.items(), target_arrays):
                kind = state.kinds[name]
                if kind is TargetKind.BOXES:
                    _fill_boxes(state, field, drawn, out)
                elif kind is TargetKind.PLAIN:
                    self._fill_plain(name, state, field, drawn, out)
                else:
                    _fill_masks(resources, name, state, field, drawn, draws, out)

    def _annotations(self, fields: Mapping[str, Field], num_images: int) -> Annotations:
        annotations = Annotations.none(num_images)
        for name, leaf in self.layout.leaves.items():
            if isinstance(leaf, BoxesLeaf):
                boxes, (counts,), _ = fields[name]
                return annotations._replace(
                    box_bounds=run_bounds(counts), boxes=boxes, are_fractions=leaf.are_fractions
                )
        return annotations

    def _fill_plain(
        self, name: str, state: TargetState, field: Field, drawn: DrawnView, out: Array
    ) -> None:
        leaf = self.layout.leaves[name]
        first_object = 0
        for row, value in enumerate(make_examples(leaf, {leaf: field}, len(out))):
            if torch.is_tensor(value):  # A copy, because a cache or another view has it too.
                value = value.as_subclass(torch.Tensor).clone()
            if name in state.filtered:
                if not leaf.form.depth and not leaf.form.shape:  # The label of the only object.
                    value = value[None] if torch.is_tensor(value) else [value]
                is_kept = drawn.is_kept[first_object : first_object + len(value)]
                first_object += len(value)
                value = _kept_entries(value, is_kept)
            out[row] = value


def _kept_entries(value: Any, is_kept: Mask) -> Any:
    if torch.is_tensor(value):
        return value[torch.from_numpy(is_kept)]
    return [entry for entry, keeps in zip(value, is_kept) if keeps]


def _fill_boxes(state: TargetState, field: Field, drawn: DrawnView, out: Array) -> None:
    (counts,) = field.lengths
    all_boxes = split_runs(drawn.boxes.astype(state.box_dtype, copy=False), counts)
    for row, (boxes, is_kept) in enumerate(zip(all_boxes, split_runs(drawn.is_kept, counts))):
        out[row] = torch.from_numpy(boxes[is_kept])


def _fill_masks(
    resources: _PassResources,
    name: str,
    state: TargetState,
    field: Field,
    drawn: DrawnView,
    draws: Draws,
    out: Array,
) -> None:
    """Write each row's masks into `out`, or if that holds objects, its `PendingMasks`."""
    instances = state.kinds[name] is TargetKind.INSTANCE_MASKS
    mask_format = MaskFormat(name, instances, state.mask_dtype, resources.decode_mask)
    (counts,) = field.lengths
    is_kept = drawn.is_kept if name in state.filtered else np.ones(len(field.values), bool)
    rows = zip(split_runs(field.values, counts), split_runs(is_kept, counts), draws.sizes.tolist())
    for row, (files, row_is_kept, (height, width)) in enumerate(rows):
        masks = PendingMasks(
            mask_format, files, row_is_kept, (height, width), drawn.operations[row]
        )
        if not out.dtype.hasobject:
            _render(masks, row, out[row])
            continue
        out[row] = masks
        if resources.mask_budget.request(masks, masks.num_bytes):
            _render(masks, row)


def _render(masks: PendingMasks, row: int, out: Array | None = None) -> None:
    try:
        masks.render(out)
    except (CorruptRecordError, FeatureError) as error:
        raise RowError(row, error) from None


def _take_masks(num_threads: int, decoded: DecodedBatch) -> DecodedBatch:
    """Render the masks that had to wait, and put all in the batch as tensors."""
    mask_arrays = [array for array in decoded.values if isinstance(array.flat[0], PendingMasks)]
    tasks = [
        functools.partial(_render, masks, row)
        for array in mask_arrays
        for row, masks in enumerate(array)
        if masks.result is None
    ]
    run_now(Job(tasks, list), num_threads)
    for array in mask_arrays:
        for row, masks in enumerate(array):
            array[row] = torch.from_numpy(masks.result)  # That ends the grant of its memory.
    return decoded
