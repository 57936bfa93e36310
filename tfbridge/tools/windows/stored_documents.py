"""Reading the documents of a corpus from TFRecord files, as text or as stored token ids."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfbridge.arrays import Array
from tfbridge.backends.protocols import Column
from tfbridge.backends.python.reference import refuse_long_lists
from tfbridge.backends.selection import Backend, backend_for
from tfbridge.errors import CorruptRecordError, InputError, RowError
from tfbridge.example import decode
from tfbridge.example.specs import Spec, VarLen
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.reading import payloads
from tfbridge.records.format.sniffing import SNIFF_SIZE
from tfbridge.records.sources.catalog import ShardSlice
from tfbridge.text.token_features import ATTENTION_MASKS
from tfbridge.tools.inputs.pipes import Pipe, open_input
from tfbridge.tools.windows import token_files
from tfbridge.tools.windows.documents import Documents, TextOrIds, mask_length_error

_BLOCK_BYTES = 1 << 20  # Records are parsed in blocks of about this size.
_BYTES_PER_RECORD = 64  # Counted on top, so that a block of empty records ends too.


class RecordDocumentReader:
    """Reads the documents in TFRecord files. With `raw_dtype`, bytes are ids, and not text.

    The first block of records decides which feature holds the documents, for all the files.
    """

    def __init__(self, documents: Documents, raw_dtype: str | None) -> None:
        self._documents = documents
        self._raw_dtype = raw_dtype
        self._specs: dict[str, Spec] = {}  # That of the documents first, and then of any mask.
        self._bytes_read = 0

    def read(self, path: str, shard_slice: ShardSlice | None) -> Iterator[TextOrIds]:
        """Yield the documents in a file, or in the slice of it that a TFDS split takes."""
        first_record = 0
        if shard_slice:
            first_record = shard_slice.records.start
        for block in _group_into_blocks(_read_payloads(path, shard_slice)):
            self._bytes_read += len(block.buffer)
            try:
                refuse_long_lists(block)
                if not self._specs:
                    self._specs = self._choose_specs(path, block)
                parser = Backend(backend_for(self._bytes_read)).parser()
                columns = parser.parse(block, self._specs, False)  # Only the keys of the specs.
                yield from self._extract_documents(path, block, columns)
            except RowError as failure:
                raise failure.at(f"{path}: record {first_record + failure.row}") from None
            first_record += len(block.starts)

    def _choose_specs(self, path: str, block: Payloads) -> dict[str, Spec]:
        """Return the spec of the documents' feature, and that of their attention mask if any."""
        dtypes = _find_dtypes(block)
        key = self._documents.choose_key(path, dtypes)
        if dtypes[key] == "float32":
            raise InputError(f"{path}: feature {key!r} holds floats. Name another with --text-key.")
        specs: dict[str, Spec] = {key: VarLen(dtypes[key])}
        if dtypes[key] == "int64":
            for mask_key in ATTENTION_MASKS:
                if dtypes.get(mask_key) == "int64":
                    specs[mask_key] = VarLen("int64")
                    break
        return specs

    def _extract_documents(
        self, path: str, block: Payloads, columns: dict[str, Column]
    ) -> Iterator[TextOrIds]:
        key, *mask_keys = self._specs
        column = columns[key]
        self._documents.num_null += int(np.count_nonzero(~column.present))
        if column.dtype == "int64":
            if mask_keys:
                yield _remove_padding(column, columns[mask_keys[0]])
            else:
                yield column.values
            return
        values = [block.buffer.data[start:end] for start, end in column.values.tolist()]
        if self._raw_dtype:
            yield _join_raw_ids(path, values, self._raw_dtype)
            return
        rows = np.arange(len(column.lengths)).repeat(column.lengths).tolist()
        for row, value in zip(rows, values):
            yield from self._documents.split_text(self._decode_text(key, row, value))

    def _decode_text(self, key: str, row: int, value: memoryview) -> str:
        try:
            text = str(value, self._documents.encoding or "utf-8", "surrogatepass")
        except (UnicodeError, LookupError):
            text = None
        # Web pages hold a stray NUL now and then, but small ids are full of them.
        if text is None or (key != "text" and "\0" in text):
            problem = (
                f"expected text in the feature {key!r}, found {bytes(value[:20])!r}. For raw ids, "
                "pass --dtype. Or name the text's --encoding, or another --text-key."
            )
            raise RowError(row, InputError(problem))
        return text


def _find_dtypes(block: Payloads) -> dict[str, str]:
    """Return the dtype of each feature in a block, from the first record that gives it one."""
    dtypes: dict[str, str] = {}
    for row, record in enumerate(block.spans()):
        try:
            for stored_key, feature in decode.entries(block.buffer.data, record):
                dtype, _ = decode.feature_value_lists(block.buffer.data, feature)
                if dtype:
                    dtypes.setdefault(decode.key_text(stored_key), dtype)
        except CorruptRecordError as error:
            raise RowError(row, error) from None
    return dtypes


def _read_payloads(path: str, shard_slice: ShardSlice | None) -> Iterator[bytes]:
    """Yield the payloads in a file or in a slice of it. Raise if TFDS counted another number."""
    file = path.open(is_seekable=False) if isinstance(path, Pipe) else open_input(path)
    num_records = 0
    with file:
        head = file.peek(SNIFF_SIZE)[:SNIFF_SIZE]  # type: ignore[attr-defined]
        for payload in payloads(path, file, head):  # type: ignore[arg-type]
            if shard_slice is None or num_records in shard_slice.records:
                yield payload
            num_records += 1
    if shard_slice and num_records != shard_slice.num_records:
        raise shard_slice.wrong_count_error(num_records)


def _group_into_blocks(records: Iterator[bytes]) -> Iterator[Payloads]:
    block = []
    size = 0
    for payload in records:
        block.append(payload)
        size += len(payload) + _BYTES_PER_RECORD
        if size >= _BLOCK_BYTES:
            yield Payloads.joined(block)
            block = []
            size = 0
    if block:
        yield Payloads.joined(block)


def _join_raw_ids(path: str, values: list[memoryview], dtype: str) -> Array:
    """Return the little-endian ids in some bytes values, as one array."""
    for value in values:
        token_files.require_whole_ids(path, len(value), dtype)
    ids = np.frombuffer(b"".join(values), np.dtype(dtype).newbyteorder("<"))
    token_files.require_plausible_width(path, ids)
    return ids


def _remove_padding(ids: Column, mask: Column) -> Array:
    """Return the ids whose attention mask is not 0. A record without a mask keeps all of them."""
    is_mismatch = mask.present & (mask.lengths != ids.lengths)
    if is_mismatch.any():
        raise RowError(int(is_mismatch.argmax()), mask_length_error("its features differ"))
    is_kept = np.ones(len(ids.values), bool)
    has_mask = mask.present.repeat(ids.lengths)
    is_kept[has_mask] = mask.values != 0
    kept: Array = ids.values[is_kept]
    return kept
