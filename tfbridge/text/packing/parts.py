"""Building the source and the decoder of a packed dataset from those of its records."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints
from tfbridge.backends.selection import Backend, backend_for
from tfbridge.errors import ArgumentError
from tfbridge.host.built_once import BuiltOnce
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.protocols import SourceInfo
from tfbridge.pipeline.record_source import RecordSource
from tfbridge.pipeline.wrappers.caching import remove_payload_cache
from tfbridge.plan.sampling import Sampling
from tfbridge.text.decoder import TokensDecoder
from tfbridge.text.packing.count_store import CountStore
from tfbridge.text.packing.counts import Summary
from tfbridge.text.packing.decoder import PackedDecoder
from tfbridge.text.packing.documents import DocumentChunk, Documents
from tfbridge.text.packing.fragments import PACKING_KERNELS, RowPlan
from tfbridge.text.packing.source import PackedSource
from tfbridge.text.packing.split_rows import SPLIT_DTYPES, SplitRows, plan_split_rows
from tfbridge.text.packing.whole_rows import WholeRows, plan_whole_rows, whole_dtypes

_PLAN_VERSION = 1
_BYTES_PER_ITEM = 1024  # Long documents add an item to a plan for about so many stored bytes.


class PackedParts(NamedTuple):
    """The parts of a packed dataset. `digest` identifies its rows in saved states."""

    source: PackedSource
    decoder: PackedDecoder
    digest: str


class _Packing(NamedTuple):
    seq_length: int
    split: bool
    truncates: bool


def build_packed_parts(pipeline: Pipeline, sampling: Sampling, split: bool) -> PackedParts:
    """Plan the rows of a pipeline's records. Any token counts that are missing are made first."""
    records, decoder = remove_payload_cache(pipeline.source, pipeline.decoder)
    if isinstance(records, PackedSource):
        raise ArgumentError("the dataset is packed already. Call packed() once.")
    if not isinstance(records, RecordSource) or not isinstance(decoder, TokensDecoder):
        raise ArgumentError("packed() needs tokens. Give the dataset transform=Tokens(seq_length).")
    options = decoder.options
    if options.seq_length is None:
        raise ArgumentError("packed() needs the length of a row. Give Tokens a seq_length.")
    if options.eos_id is not None:
        message = "packed() starts a document with each record, and not after eos_id. Drop that."
        warnings.warn(message, stacklevel=4)
    packing = _Packing(options.seq_length, split, options.truncate and not split)
    catalog = records.catalog
    documents = Documents(catalog, sampling, options.key)

    backend = _backend_for(records.backend, catalog.num_bytes)
    store = CountStore(catalog, decoder, backend, expects_key=sampling.selection is None)
    summaries = store.count()
    digest = _digest_rows(documents, summaries, packing)
    name = repr(("packed rows", digest, packing, store.tag, catalog.identity, summaries))
    plan, damaged = _plan_rows(name, documents, store, packing, records.backend)
    if pipeline.skip_log:
        pipeline.skip_log.leave_out("record", damaged.tolist(), documents.size, documents.describe)
    if not plan.num_rows:
        raise ArgumentError(
            f"feature {options.key!r} is empty in all {documents.size} records, so there is "
            "nothing to pack. Check the files and the key."
        )

    info = _describe_rows(records.info, documents, plan, digest)
    cache = next(iter(pipeline.caches), None)
    source = PackedSource(records, cache, documents, options.dtype, plan, info)
    count_files = f"the files *{store.tag}* in {' and in '.join(map(str, store.directories))}"
    max_tokens = packing.seq_length if packing.truncates else None
    return PackedParts(source, PackedDecoder(decoder, max_tokens, count_files), digest)


def _plan_rows(
    name: str, documents: Documents, store: CountStore, packing: _Packing, backend: Backend
) -> tuple[RowPlan, Ints]:
    """Return the plan, which the host's processes share, and the documents that are damaged."""
    seq_length = packing.seq_length

    def build() -> Iterator[dict[str, Array]]:
        damaged = []

        def read_counts() -> Iterator[DocumentChunk]:
            for chunk in documents.read_counts(store.load):
                damaged.append(chunk.damaged)
                yield chunk

        if packing.split:
            yield from plan_split_rows(documents, read_counts(), seq_length)
        else:
            best_fit = _backend_for(backend, documents.size).load(PACKING_KERNELS).best_fit
            chunks = read_counts()
            yield from plan_whole_rows(documents, chunks, seq_length, packing.truncates, best_fit)
        yield from ({"damaged": numbers} for numbers in damaged)

    dtypes = SPLIT_DTYPES if packing.split else whole_dtypes(documents.size, seq_length)
    size = max(documents.size, documents.catalog.num_bytes // _BYTES_PER_ITEM)
    arrays = BuiltOnce(name, size, {**dtypes, "damaged": np.int64}, build)
    plan = SplitRows(seq_length, arrays) if packing.split else WholeRows(arrays)
    return plan, arrays["damaged"]


def _backend_for(backend: Backend, size: int) -> Backend:
    """Return the backend for a job of this size. A large one is worth waiting for the kernels."""
    return Backend(backend_for(size) if backend.name == "numba" else "python")


def _digest_rows(documents: Documents, summaries: list[Summary], packing: _Packing) -> str:
    """Return a hash of all that decides the rows. Saved states hold it, so never change it."""
    selection = documents.sampling.selection
    selection_digest = selection.digest if selection else ""
    settings = f"{_PLAN_VERSION} {packing.seq_length} {int(packing.split)} {selection_digest}"
    digest = hashlib.sha256(settings.encode())
    for part, summary in zip(documents.catalog.stretches, summaries):
        if part.records:
            digest.update(f"{part.records.start} {part.records.stop} ".encode() + summary.digest)
    return digest.hexdigest()[:32]


def _describe_rows(
    records: SourceInfo, documents: Documents, plan: RowPlan, digest: str
) -> SourceInfo:
    return records._replace(
        shard_bounds=np.unique(plan.first_rows(documents.shard_bounds)),
        num_bytes=records.num_bytes * documents.size // documents.catalog.num_records,
        digest=hashlib.sha256((records.digest + digest).encode()).hexdigest()[:32],
    )
