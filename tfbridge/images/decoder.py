"""What the decoders of `Images` and `ImageNet` share: dividing a batch among threads, and `keep=`.

The arrays of a batch are those of the recipe, and then one for each kept feature. That one holds a
`Field` for each row, so that a mixture can merge it as it does the others.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tfbridge.arrays import Array, UInts, object_array
from tfbridge.batches.assembly import make_batch, make_examples
from tfbridge.features.feature_trees import LeafTree
from tfbridge.features.fields import Field, Leaf
from tfbridge.features.keeping import join_rows, kept_leaves, split_into_rows
from tfbridge.features.schema import dtype_learner
from tfbridge.host.prefetch import Job
from tfbridge.images.codecs.decode import IMAGE_INFLATION
from tfbridge.images.codecs.loading import load_codecs
from tfbridge.images.features import ItemKeys
from tfbridge.pipeline.batch_builder import BatchBuilder, FillTask, split_rows
from tfbridge.pipeline.field_parser import FieldDecoder, FieldParser
from tfbridge.pipeline.outputs import ArraySpec, Assembler, DecodedBatch, OutputSpec
from tfbridge.pipeline.protocols import JobLimits, MakeJob, PassContext, Reader
from tfbridge.pipeline.recipe import RecipeContext, advice_for_recipe
from tfbridge.plan.schedule import BatchIndices
from tfbridge.records.format.payloads import Payloads

# Threads share a batch, in chunks that are large enough to make their fixed costs small.
_MAX_CHUNK_IMAGES = 32
_MAX_CHUNK_BYTES = 8 << 20

# Fills the recipe's arrays for some rows, given the fields of its leaves by name, and the seeds.
FillImages = Callable[[list[Array], Mapping[str, Field], UInts], None]
KeptLeaves = tuple[tuple[str, Leaf], ...]


def image_parser(leaves: dict[str, Leaf], keys: ItemKeys, context: RecipeContext) -> FieldParser:
    """Return the parser whose tree is a pair: the recipe's `leaves`, and those that it keeps."""
    kept = kept_leaves(keys.keep or [], dtype_learner(context.open_catalog))
    return FieldParser(LeafTree((leaves, kept)), context.backend, load_codecs)


@dataclass(frozen=True)
class ImageAssembler(Assembler):
    """Makes the items `(image, label, kept)`. `kept` is None if the items have no such part."""

    has_label: bool
    kept: KeptLeaves | None

    @abstractmethod
    def make_item(self, tensors: list[Any]) -> tuple[Any, ...]:
        """Return an item without its kept part, from the recipe's arrays as tensors or objects."""

    @property
    def gives_pairs(self) -> bool:
        return self.has_label and self.kept is None

    def make_batch(self, decoded: DecodedBatch) -> Any:
        specs = self._recipe_specs(decoded)
        item = self.make_item(list(map(to_tensor, decoded.values, specs)))
        if self.kept is None:
            return item
        kept = make_batch(dict(self.kept), self._kept_fields(decoded), decoded.indices.num_rows)
        return *item, kept

    def make_samples(self, decoded: DecodedBatch) -> Iterable[Any]:
        specs = self._recipe_specs(decoded)
        items = []
        for row in range(decoded.indices.num_rows):
            tensors = [
                to_tensor(array[row, ...], spec) for array, spec in zip(decoded.values, specs)
            ]
            items.append(self.make_item(tensors))
        if self.kept is None:
            return items
        all_kept = make_examples(dict(self.kept), self._kept_fields(decoded), len(items))
        return [(*item, kept) for item, kept in zip(items, all_kept)]

    def _recipe_specs(self, decoded: DecodedBatch) -> Sequence[ArraySpec]:
        specs = decoded.output.arrays
        return specs[: len(specs) - len(self.kept or ())]

    def _kept_fields(self, decoded: DecodedBatch) -> dict[Leaf, Field]:
        arrays = decoded.values[len(self._recipe_specs(decoded)) :]
        leaves = [leaf for _, leaf in self.kept or ()]
        return {leaf: join_rows(array.tolist()) for leaf, array in zip(leaves, arrays)}


def to_tensor(array: Array, spec: ArraySpec) -> Any:
    """Return a batch's array or one of its rows as a tensor, or else as the objects it holds."""
    if spec.holds_objects:
        return array.tolist()
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if spec.dtype == "bfloat16" else tensor


@dataclass(frozen=True)
class ImageDecoder(FieldDecoder, ABC):
    """The base of the `Decoder[Payloads]` of an image recipe. `parser` is from `image_parser`."""

    keys: ItemKeys

    copies_fields = True
    min_chunk_samples = 16
    job_limits = JobLimits(decodes_images=True, max_samples=_MAX_CHUNK_IMAGES)
    advice_for_wrong_dtype = (
        "name another key in the recipe. A target that is no integer goes in keep=, with "
        "label_key=None, and a spec in keep= needs the dtype that is stored."
    )

    @property
    @abstractmethod
    def output(self) -> OutputSpec:
        """What it gives for each sample."""

    @abstractmethod
    def decoded_image_leaf(self) -> Leaf:
        """Return the leaf that gives a whole decoded image, for a cache to keep."""

    @abstractmethod
    def load_fill(self, context: PassContext) -> FillImages:
        """Load the kernels, and return the function that fills the recipe's arrays."""

    @property
    def kept(self) -> KeptLeaves | None:
        """The key and the leaf of each kept feature, or None if the items have no such part."""
        _, kept = self.parser.tree.tree
        return None if self.keys.keep is None else tuple(kept.items())

    @property
    def kept_leaves(self) -> list[Leaf]:
        return [leaf for _, leaf in self.kept or ()]

    @property
    def kept_specs(self) -> list[ArraySpec]:
        """The last arrays of a batch."""
        return [ArraySpec(key, "object") for key, _ in self.kept or ()]

    @property
    def has_fixed_kept_shapes(self) -> bool:
        # A padded or stacked batch is as wide as its longest record.
        return all(leaf.form.batching == "ragged" for leaf in self.kept_leaves)

    def tree_to_cache(self) -> LeafTree | None:
        leaves, kept = self.parser.tree.tree
        return LeafTree(({**leaves, "image": self.decoded_image_leaf()}, kept))

    def open(self, context: PassContext) -> MakeJob[Payloads]:
        read_fields = self.parser.open()
        fill_images = self.load_fill(context)
        leaves, kept = self.parser.tree.tree
        output = self.output
        builder = BatchBuilder(output, context.memory)
        num_recipe_arrays = len(output.arrays) - len(kept)

        def fill(reader: Reader[Payloads], indices: BatchIndices, arrays: list[Array]) -> None:
            with advice_for_recipe(self.advice_for_wrong_dtype):
                fields = read_fields(reader, indices)
            for array, leaf in zip(arrays[num_recipe_arrays:], kept.values()):
                array[:] = object_array(split_into_rows(fields[leaf]))
            fields_by_name = {name: fields[leaf] for name, leaf in leaves.items()}
            fill_images(arrays[:num_recipe_arrays], fields_by_name, indices.seeds)

        def make_job(reader: Reader[Payloads], indices: BatchIndices) -> Job:
            chunks = _split_into_chunks(indices, context.tasks_per_job, self.min_chunk_samples)
            bytes_for_all = self.working_bytes(indices, chunks)
            # Two jobs always run, so each may work in half of the budget.
            num_tasks = len(chunks) * context.read_ahead // (2 * bytes_for_all)
            num_tasks = min(max(num_tasks, 1), len(chunks))
            working_bytes = bytes_for_all * num_tasks // len(chunks)
            working_bytes += self.variable_size_bytes(indices)
            fill_rows = functools.partial(fill, reader)
            tasks = [FillTask(fill_rows, share) for share in _deal(chunks, num_tasks)]
            return builder.job(indices, tasks, working_bytes)

        return make_job

    def variable_size_bytes(self, indices: BatchIndices) -> int:
        """Return about how large those images are that have no place in the batch's arrays."""
        return 0

    def working_bytes(self, indices: BatchIndices, chunks: list[range]) -> int:
        """Return about how much memory it takes to decode all of these chunks at once."""
        if self.parser.is_cached(indices.records):
            return 1
        stored_bytes = max(indices.num_bytes, 1)
        fills_cache = any(leaf.form.has_variable_size for leaf in self.parser.tree.leaves)
        if fills_cache:
            bytes_being_decoded = stored_bytes
        else:  # A thread holds one image's pixels at a time, at worst the largest of its chunk.
            starts = [chunk.start for chunk in chunks]
            bytes_being_decoded = int(np.maximum.reduceat(indices.sizes, starts).sum())
        return 2 * stored_bytes + IMAGE_INFLATION * bytes_being_decoded


def _split_into_chunks(indices: BatchIndices, min_num_chunks: int, min_size: int) -> list[range]:
    num_rows = indices.num_rows
    chunk_size = -(-num_rows // min_num_chunks)
    chunk_size = min(max(chunk_size, min_size), _MAX_CHUNK_IMAGES)
    num_fitting = _MAX_CHUNK_BYTES * num_rows // max(indices.num_bytes, 1)
    return split_rows(num_rows, max(min(chunk_size, num_fitting), 1))


def _deal(chunks: list[range], num_tasks: int) -> list[list[range]]:
    """Divide the chunks among so many tasks, as evenly as possible."""
    bounds = [len(chunks) * task // num_tasks for task in range(num_tasks + 1)]
    return [chunks[start:stop] for start, stop in zip(bounds, bounds[1:])]
