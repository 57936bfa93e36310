"""The documents in TFRecord files, as text or as stored ids."""

from __future__ import annotations

import itertools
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
from tfbridge.text.token_marks import ATTENTION_MASKS
from tfbridge.tools.inputs.pipes import Pipe, open_input
from tfbridge.tools.windows import token_files
from tfbridge.tools.windows.documents import Documents, Part, mask_length_error

_BLOCK_BYTES = 1 << 20
_BYTES_A_RECORD = 64  # So that a block of empty records ends too.


class StoredDocuments:
    """A reader of the documents in TFRecord files. With `dtype`, bytes are raw ids."""

    def __init__(self, documents: Documents, dtype: str | None) -> None:
        self._documents = documents
        self._raw_dtype = dtype
        self._specs: dict[str, Spec] = {}  # That of the documents first, and then of any mask.
        self._bytes_read = 0

    def read(self, path: str, stretch: ShardSlice | None) -> Iterator[Part]:
        """Yield the documents in a file, or in the stretch of it that a TFDS split has."""
        first = stretch.records.start if stretch else 0
        for block in _blocks(_payloads(path, stretch)):
            self._bytes_read += len(block.buffer)
            try:
                refuse_long_lists(block)
                self._specs = self._specs or self._choose_specs(path, block)
                parser = Backend(backend_for(self._bytes_read)).parser()
                yield from self._parts(block, parser.parse(block, self._specs, False), path)
            except RowError as failure:
                raise failure.at(f"{path}: record {first + failure.row}") from None
            first += len(block.starts)

    def _choose_specs(self, path: str, block: Payloads) -> dict[str, Spec]:
        dtypes: dict[str, str] = {}
        for row, record in enumerate(block.spans()):
            try:
                for stored_key, feature in decode.entries(block.buffer.data, record):
                    if dtype := decode.feature_lists(block.buffer.data, feature)[0]:
                        dtypes.setdefault(decode.key_text(stored_key), dtype)
            except CorruptRecordError as error:
                raise RowError(row, error) from None
        key = self._documents.choose_key(path, dtypes)
        if dtypes[key] == "float32":
            raise InputError(f"{path}: feature {key!r} holds floats. Name another with --text-key.")
        masks = [mask for mask in ATTENTION_MASKS if dtypes.get(mask) == dtypes[key] == "int64"]
        return {name: VarLen(dtypes[name]) for name in [key, *masks[:1]]}

    def _parts(self, block: Payloads, columns: dict[str, Column], path: str) -> Iterator[Part]:
        column, *masks = (columns[key] for key in self._specs)
        self._documents.num_null += int(np.count_nonzero(~column.present))
        if column.dtype == "int64":
            yield _without_padding(column, masks[0]) if masks else column.values
            return
        values = [block.buffer.data[start:end] for start, end in column.values.tolist()]
        if self._raw_dtype:
            for value in values:
                token_files.require_whole_ids(path, len(value), self._raw_dtype)
            ids = np.frombuffer(b"".join(values), np.dtype(self._raw_dtype).newbyteorder("<"))
            token_files.require_plausible_width(path, ids)
            yield ids
            return
        rows = np.arange(len(column.lengths)).repeat(column.lengths).tolist()
        for row, value in zip(rows, values):
            yield from self._documents.of_text(self._text(row, value))

    def _text(self, row: int, value: memoryview) -> str:
        key = next(iter(self._specs))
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


def _payloads(path: str, stretch: ShardSlice | None) -> Iterator[bytes]:
    with path.open(is_seekable=False) if isinstance(path, Pipe) else open_input(path) as file:
        head = file.peek(SNIFF_SIZE)[:SNIFF_SIZE]  # type: ignore[attr-defined]
        count = 0
        for payload in payloads(path, file, head):  # type: ignore[arg-type]
            if stretch is None or count in stretch.records:
                yield payload
            count += 1
    if stretch and count != stretch.num_records:
        raise stretch.miscounted(count)


def _blocks(records: Iterator[bytes]) -> Iterator[Payloads]:
    for first in records:
        block = []
        size = 0
        for payload in itertools.chain([first], records):
            block.append(payload)
            size += len(payload) + _BYTES_A_RECORD
            if size >= _BLOCK_BYTES:
                break
        yield Payloads.joined(block)


def _without_padding(ids: Column, mask: Column) -> Array:
    mismatches = mask.present & (mask.lengths != ids.lengths)
    if mismatches.any():
        raise RowError(int(mismatches.argmax()), mask_length_error("its features differ"))
    is_kept = np.ones(len(ids.values), bool)
    is_kept[mask.present.repeat(ids.lengths)] = mask.values != 0
    kept: Array = ids.values[is_kept]
    return kept
