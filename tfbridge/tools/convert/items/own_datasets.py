"""The source of rows for tfbridge's own datasets, whose specs say how features were stored."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader

from tfbridge.datasets.base import PlannedDataset, pipeline_of
from tfbridge.datasets.epoch_samples import EpochSamples, as_samples, pipelines_in
from tfbridge.datasets.indexed import IndexedShards, indexed_with_decoder, pipeline_of_indexed
from tfbridge.datasets.loader import Loader
from tfbridge.errors import ArgumentError
from tfbridge.example.encode import keep_features
from tfbridge.example.specs import AnySpec
from tfbridge.features.feature_trees import RAW, LeafTree
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.field_decoders import AllKeysDecoder, TreeDecoder
from tfbridge.pipeline.field_parser import FieldParser
from tfbridge.pipeline.wrappers.caching import remove_payload_cache
from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.items.indexable import indexable_source
from tfbridge.tools.convert.items.kept_kinds import KeptKinds
from tfbridge.tools.convert.items.rows import RowMaker, is_skipped
from tfbridge.tools.convert.sources import Source


def refuse_batches(source: object) -> None:
    """Raise for a loader of batches, each of which would become one flattened record."""
    if not isinstance(source, (DataLoader, Loader)):
        return
    is_batched = isinstance(source, DataLoader) and source.batch_sampler is not None
    if isinstance(source.dataset, PlannedDataset):
        is_batched |= pipeline_of(source.dataset).batching.size is not None
    if is_batched:
        raise ArgumentError(
            "source is a loader of batches, and each row is one record. Give its dataset, or loop "
            "over it with ShardedWriter.write_batch."
        )


def with_kinds(row_maker: RowMaker, source: object) -> RowMaker:
    """Return a maker that keeps the kinds of feature that our datasets in `source` read, if any."""
    pipelines = pipelines_in(source)
    if not pipelines:
        return row_maker
    trees = [tree for pipeline in pipelines for tree in pipeline.decoder.output.trees]
    return dataclasses.replace(row_maker, kinds=KeptKinds(trees))


def own_source(
    source: object, row_maker: RowMaker, choices: Choices, num_workers: int | None
) -> Source | None:
    """Return the source for one of our datasets, or None for anything else."""
    samples = as_samples(source)
    if samples is None:
        return None
    pipeline = pipeline_of_indexed(samples)
    dataset: Any = samples
    row_maker = dataclasses.replace(row_maker, describe=samples.describe)
    has_options = row_maker.names or choices.columns or choices.types
    if row_maker.function is None and not has_options and (copies := _stored_copies(samples)):
        dataset = copies
        row_maker = dataclasses.replace(row_maker, payload_specs=copies.specs)
    rows = indexable_source(dataset, row_maker, num_workers, _max_chunk_items(pipeline))
    if pipeline.skip_log:
        return rows._replace(num_rows=None)
    return rows


def _max_chunk_items(pipeline: Pipeline) -> int:
    """Return how many samples may be decoded at once, however little is kept of them."""
    limits = pipeline.decoder.job_limits
    num_fitting = limits.max_bytes * pipeline.order.size // max(pipeline.source.info.num_bytes, 1)
    return min(limits.max_samples, num_fitting)


class _StoredCopies:
    """A dataset's records as payloads, with the features that it reads exactly as they are stored.

    The samples are still decoded, so that a record that the dataset refuses is refused here too.
    """

    def __init__(
        self, samples: IndexedShards, parser: FieldParser, specs: Mapping[str, AnySpec]
    ) -> None:
        self.specs = specs
        self._tree = parser.tree
        with_payloads = LeafTree((self._tree.tree, RAW.tree))
        decoder = TreeDecoder(FieldParser(with_payloads, parser.backend, parser.load_codecs))
        self._samples = indexed_with_decoder(samples, decoder)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitems__(self, indices: Sequence[int]) -> list[object]:
        items = self._samples.__getitems__(indices)
        return [item if is_skipped(item) else self._copy(item[1]) for item in items]

    def _copy(self, payload: bytes) -> bytes:
        if not (self._tree.specs or self._tree.lists):  # The dataset reads all of it.
            return payload
        return keep_features(payload, self._tree.specs, self._tree.lists)


def _stored_copies(samples: IndexedShards) -> _StoredCopies | None:
    """Return the copies of a dataset's records, or None if its samples are not just features."""
    pipeline = pipeline_of_indexed(samples)
    if pipeline.stages or type(samples) not in (IndexedShards, EpochSamples):
        return None
    _, decoder = remove_payload_cache(pipeline.source, pipeline.decoder)
    if isinstance(decoder, AllKeysDecoder):
        return _StoredCopies(samples, FieldParser(RAW, decoder.backend), decoder.schema.specs)
    if not isinstance(decoder, TreeDecoder):
        return None
    leaves = decoder.parser.tree.leaves
    specs = {key: spec for leaf in leaves for key, spec in leaf.feature_specs.items()}
    return _StoredCopies(samples, decoder.parser, specs)
