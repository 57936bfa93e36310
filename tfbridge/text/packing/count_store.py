"""Finding, making and keeping the token counts of a catalog's shards."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from tfbridge.backends.selection import Backend
from tfbridge.errors import FeatureError
from tfbridge.features.hints import StoredKeys
from tfbridge.features.scanning import ShardScanner
from tfbridge.features.schema import sample_keys
from tfbridge.host.cores import allowed_cores
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.catalog import Catalog
from tfbridge.sidecars.store import ScanOptions, SidecarStore
from tfbridge.storage.location import Location
from tfbridge.text.decoder import TokensDecoder
from tfbridge.text.packing import counts as counts_file
from tfbridge.text.packing.counting import TokenCounter
from tfbridge.text.packing.counts import DAMAGED, Summary, TokenCounts
from tfbridge.text.tokenizing import BATCH_CHARACTERS

_MAX_THREADS = 8  # For each shard. The tokenizer has threads of its own too.
_DAMAGED_RECORD = TokenCounts(np.array([DAMAGED]))


class CountStore(SidecarStore[TokenCounts, Summary]):
    """The counts of the tokens that a `TokensDecoder` gives for the records of a catalog.

    With `expects_key`, it refuses to scan if none of a sample of the records has the key.
    """

    # A process takes few shards at a time, to leave the others to other ranks. One can take long.
    scan_options = ScanOptions(num_shards=2, patience=3600.0, shows_progress=False)

    def __init__(
        self, catalog: Catalog, decoder: TokensDecoder, backend: Backend, expects_key: bool = True
    ) -> None:
        self._catalog = catalog
        self._progress = _Progress(catalog)
        codec = _CountCodec(catalog, decoder, backend, expects_key, self._progress)
        super().__init__(codec, catalog.index.directories, catalog.salvages)
        self.tag = codec.tag
        self._cancelled = codec.cancelled

    def count(self) -> list[Summary]:
        """Return the summary of each whole shard. Those without counts are scanned first."""
        with contextlib.closing(self._progress):
            summaries = self.summaries(self._catalog.shards)
        return [summaries[shard] for shard in self._catalog.shards]

    def _cancel_scans(self) -> None:
        self._cancelled.set()


class _Progress:
    """A bar of the records that have been counted, here or elsewhere. Any thread may move it."""

    def __init__(self, catalog: Catalog) -> None:
        self._left = {
            shard: part.num_records for shard, part in zip(catalog.shards, catalog.stretches)
        }
        self._total = sum(self._left.values())
        self._lock = threading.Lock()
        self._bar: tqdm | None = None

    def show(self) -> None:
        """Start the bar, unless that is done. It appears only on a terminal."""
        with self._lock:
            if self._bar is None:
                self._bar = tqdm(
                    desc="Counting tokens",
                    total=self._total,
                    initial=self._total - sum(self._left.values()),
                    unit=" records",
                    unit_scale=True,
                    leave=False,
                    disable=None,
                    delay=2,
                )

    def advance(self, shard: Shard, num_records: int) -> None:
        with self._lock:
            left = self._left.get(shard, 0)
            self._left[shard] = max(left - num_records, 0)
            if self._bar is not None:
                self._bar.update(min(num_records, left))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _CountCodec:
    """The sidecar `Codec` of token counts."""

    def __init__(
        self,
        catalog: Catalog,
        decoder: TokensDecoder,
        backend: Backend,
        expects_key: bool,
        progress: _Progress,
    ) -> None:
        options = decoder.options
        tokenizer = decoder.tokenizer
        self._catalog = catalog
        self._key = options.key
        self._expects_key = expects_key
        self._progress = progress
        self.cancelled = threading.Event()
        self._counter = TokenCounter(replace(decoder.parser, backend=backend), options, tokenizer)
        if tokenizer is None:
            self._scanner = ShardScanner(catalog, backend)
        else:
            num_threads = min(allowed_cores(), _MAX_THREADS)
            self._scanner = ShardScanner(catalog, backend, BATCH_CHARACTERS, num_threads)
        identity = [options.key, options.mark_keys, tokenizer.digest if tokenizer else None]
        self._name = hashlib.sha256(json.dumps(identity).encode()).digest()[:16]
        self.tag = f".tokens-{self._name[:8].hex()}"

    def scan(self, shard: Shard, is_damaged: bool) -> TokenCounts:
        if self._expects_key and self._sampled_keys and self._key not in self._sampled_keys:
            hint = StoredKeys(self._sampled_keys, set()).hint(self._key)
            raise FeatureError(
                f"{shard.path}: feature {self._key!r} is in none of the sampled records. Name the "
                f"right one with key=, or --text-key. {hint}"
            )

        def count(payloads: Payloads) -> TokenCounts:
            if self.cancelled.is_set():
                raise CancelledError
            counts = self._counter.count(payloads)
            self._progress.advance(shard, len(payloads.starts))
            return counts

        self._progress.show()
        if_damaged = _DAMAGED_RECORD if is_damaged else None
        return TokenCounts.joined(self._scanner.scan(shard, count, if_damaged))

    def serialize(self, shard: Shard, sidecar: TokenCounts) -> bytes:
        return counts_file.serialize(shard.fingerprint, self._name, sidecar)

    def deserialize(self, shard: Shard, data: bytes) -> TokenCounts | None:
        return counts_file.deserialize(shard.fingerprint, self._name, data)

    def summarize(self, shard: Shard, sidecar: TokenCounts) -> Summary:
        self._progress.advance(shard, len(sidecar.counts))
        return counts_file.summarize(sidecar)

    def header_reader(self, shard: Shard) -> Callable[[Location], Summary | None]:
        return functools.partial(self._read_header, shard)

    def _read_header(self, shard: Shard, path: Location) -> Summary | None:
        with path.open(counts_file.PREAMBLE_BYTES) as file:
            preamble = file.read(counts_file.PREAMBLE_BYTES)
        summary = counts_file.read_summary(shard.fingerprint, self._name, preamble)
        if summary is not None:
            self._progress.advance(shard, summary.num_records)
        return summary

    @functools.cached_property
    def _sampled_keys(self) -> set[str]:
        return set(sample_keys(self._catalog))
