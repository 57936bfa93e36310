"""Scanning a shard for its *column*: the values of one key in every record.

A column is kept as a sidecar, like the shard's index, so that each shard is scanned only once.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable

import numpy as np

from tfbridge.arrays import Ints, run_sums
from tfbridge.backends.protocols import Column, Join, Parser
from tfbridge.backends.python.reference import refuse_other_messages
from tfbridge.backends.selection import Backend
from tfbridge.errors import (
    FeatureError,
    RowError,
    WrongDtype,
)
from tfbridge.example.specs import FixedLen, Spec, VarLen
from tfbridge.features.columns import stored
from tfbridge.features.columns.stored import DAMAGED, Kind, ShardColumn
from tfbridge.features.scanning import ShardScanner
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.catalog import Catalog
from tfbridge.sidecars.store import SidecarStore

ONE_DTYPE = (
    "A column has one dtype: write the records again with that, or name another key. If empty "
    "bytes stand for nulls among numbers, call column(key, default=NUMBER)."
)
_DAMAGED_RECORD = ShardColumn(None, np.array([DAMAGED]), np.zeros(1, int))


class ColumnCodec:
    """The sidecar `Codec` of the column of `key` in a catalog's shards.

    Args:
        with_values: keep the values, and not just their lengths.
        before_scan: called whenever a shard has to be read.
        has_default: empty bytes among numbers count as absent.
    """

    def __init__(
        self,
        catalog: Catalog,
        key: str,
        with_values: bool,
        backend: Backend,
        before_scan: Callable[[], None],
        has_default: bool = False,
    ) -> None:
        self._key = key
        self._has_default = has_default
        self._before_scan = before_scan
        if has_default:
            variant = "nullable"
        elif with_values:
            variant = "column"
        else:
            variant = "lengths"
        self._name = hashlib.sha256(f"{variant} {key}".encode()).digest()[:16]
        self.tag = f".{variant}-{self._name[:8].hex()}"
        self._parser = backend.parser()
        self._scanner = ShardScanner(catalog, backend)
        self._join = backend.joiner() if with_values else None

    def scan(self, shard: Shard, is_damaged: bool) -> ShardColumn:
        self._before_scan()
        parser = _ColumnParser(self._parser, self._key, self._join, self._has_default)
        if_damaged = _DAMAGED_RECORD if is_damaged else None
        return ShardColumn.joined(self._scanner.scan(shard, parser.parse, if_damaged))

    def serialize(self, shard: Shard, sidecar: ShardColumn) -> bytes:
        return stored.serialize(shard.fingerprint, self._name, sidecar)

    def deserialize(self, shard: Shard, data: bytes) -> ShardColumn | None:
        return stored.deserialize(shard.fingerprint, self._name, data)

    def summarize(self, shard: Shard, sidecar: ShardColumn) -> ShardColumn:
        return sidecar  # A column is always wanted whole.

    def header_reader(self, shard: Shard) -> None:
        return None


def load_columns(catalog: Catalog, codec: ColumnCodec) -> list[ShardColumn]:
    """Return the column of each whole shard. Those that are not stored are scanned and stored."""
    store = SidecarStore(codec, catalog.index.directories, catalog.salvages)
    columns = store.summaries(catalog.shards)
    return [columns[shard] for shard in catalog.shards]


class _ColumnParser:
    """Parses a key in one shard, and learns its kind from the first record that has it.

    Without `join`, it keeps no values.
    """

    def __init__(self, parser: Parser, key: str, join: Join | None, has_default: bool) -> None:
        self._parser = parser
        self._key = key
        self._join = join
        self._has_default = has_default
        self._kind: Kind | None = None

    def parse(self, payloads: Payloads) -> ShardColumn:
        """Return the column of the shard's next records, or raise `RowError`."""
        if self._kind:
            candidates = [[self._kind]]
        else:
            features = [(dtype, False) for dtype in stored.DTYPES]
            feature_lists = [(dtype, True) for dtype in stored.DTYPES]
            candidates = [features, feature_lists]
        for kinds in candidates:
            if found := self._parse_as_any(payloads, kinds):
                self._kind = found.kind
                return found
        num_records = len(payloads.starts)
        return ShardColumn(None, np.zeros(num_records, int), np.zeros(num_records, int))

    def _parse_as_any(self, payloads: Payloads, kinds: list[Kind]) -> ShardColumn | None:
        """Parse the key as the first of these kinds whose dtype fits every record, or raise."""
        mismatches: list[RowError] = []
        for kind in kinds:
            try:
                return self._parse_as(payloads, kind)
            except RowError as failure:
                if not isinstance(failure.error, WrongDtype):
                    raise
                mismatches.append(failure)
        # The dtype that got furthest is that of the first record with the key.
        furthest = max(mismatches, key=lambda mismatch: mismatch.row)
        assert isinstance(furthest.error, WrongDtype)
        raise RowError(furthest.row, FeatureError(f"{furthest.error.mismatch} {ONE_DTYPE}"))

    def _parse_as(self, payloads: Payloads, kind: Kind) -> ShardColumn | None:
        """Parse the key as one kind. Return None if no record so far has had it as that."""
        dtype, is_list = kind
        key = self._key
        if is_list:
            column, counts, _ = self._parser.parse_lists(payloads, {key: dtype})[key]
        else:
            spec: Spec = VarLen(dtype)
            if self._has_default and dtype != "bytes":
                spec = FixedLen((), dtype, 0)  # With a default, the parser allows empty bytes.
            column = self._parser.parse(payloads, {key: spec}, False)[key]
            refuse_other_messages(payloads, {key: column}, {})
            counts = column.lengths
        if not (column.present.any() or self._kind):
            return None
        return self._to_shard_column(payloads, kind, column, counts)

    def _to_shard_column(
        self, payloads: Payloads, kind: Kind, column: Column, counts: Ints
    ) -> ShardColumn:
        dtype, is_list = kind
        num_bytes = np.zeros(len(counts), int)
        if dtype == "bytes":
            starts, ends = column.values.T
            sizes = ends - starts
            num_bytes = run_sums(sizes, column.lengths)
            if is_list:  # The column's rows are steps.
                num_bytes = run_sums(num_bytes, counts)
        result = ShardColumn(kind, counts.copy(), num_bytes)
        if self._join is None:
            return result
        if is_list:
            result = result._replace(step_lengths=column.lengths)
        if dtype == "bytes":
            data, _ = self._join(payloads.buffer, column.values, column.lengths)
            return result._replace(sizes=sizes, data=data)
        little_endian = column.values.astype(column.values.dtype.newbyteorder("<"))
        return result._replace(data=little_endian.view(np.uint8))
