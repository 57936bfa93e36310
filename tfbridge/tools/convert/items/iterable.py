"""The source of rows for any iterable, even one that can be read only once.

Each item is pickled as soon as it comes, because a generator may change it afterwards. The pickles
go to the workers, and to a working file, from which a repeated pass takes them again.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfbridge.errors import InputError, add_location
from tfbridge.storage.sink import Sink
from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.items.chunks import (
    CHUNK_BYTES,
    MIN_CHUNKS_PER_WORKER,
    Chunk,
    ChunkReader,
    ChunkSize,
    default_workers,
    read_chunks,
)
from tfbridge.tools.convert.items.rows import PAYLOAD_TYPES, RowMaker, describe_item
from tfbridge.tools.convert.sources import Source, Tasks, is_instance_of

_LENGTH = struct.Struct("<Q")


def iterable_source(
    items: Iterable[object],
    row_maker: RowMaker,
    num_workers: int | None,
    scratch: Callable[[str], str],
    cleanup: contextlib.ExitStack,
) -> Source:
    """Return the source that reads `items`. `scratch` gives the path of a working file."""
    if num_workers is None:  # Without a function, workers would have too little to do.
        num_workers = 0 if row_maker.function is None else default_workers()
    pickles = _ReplayedPickles(items, scratch, cleanup, has_function=row_maker.function is not None)

    def make_tasks(choices: Choices) -> Tasks:
        size = ChunkSize()
        chunks = _chunks(pickles.read(), size, num_workers)
        reader = ChunkReader(_unpickle, row_maker, choices)
        yield from read_chunks(reader, chunks, size, num_workers)
        if pickles.error:
            raise pickles.error

    return Source(row_maker.source_name, None, make_tasks)


class _ReplayedPickles:
    """The pickles of an iterable's items, which can be read any number of times.

    An exception ends them, and is kept in `error`. A DataLoader would take it for one of its own.
    """

    def __init__(
        self,
        items: Iterable[object],
        scratch: Callable[[str], str],
        cleanup: contextlib.ExitStack,
        has_function: bool,
    ) -> None:
        self.error: Exception | None = None
        self._items = items
        self._iterator: Iterator[object] | None = None
        self._scratch = scratch
        self._cleanup = cleanup
        self._has_function = has_function
        self._num_read = 0
        self._are_payloads: bool | None = None

    def read(self) -> Iterator[bytes]:
        """Yield the pickles of the items that were read before, and then those of the rest."""
        path = self._scratch("items")
        if self._iterator is None:
            self._iterator = iter(self._items)
            self._sink = Sink(path, buffer=0)
            self._cleanup.callback(self._sink.abandon)
        else:
            yield from _read_pickles(path)
        try:
            for item in self._iterator:
                yield self._keep(item)
        except Exception as error:
            add_location(error, describe_item(self._num_read), "reading")
            self.error = error

    def _keep(self, item: object) -> bytes:
        """Return an item's pickle, and store it if a pass may have to be repeated."""
        is_payload = isinstance(item, PAYLOAD_TYPES) and not self._has_function
        if self._are_payloads is None:
            self._are_payloads = is_payload
        if is_payload != self._are_payloads:
            raise InputError("payloads and rows are mixed. Give encode_example(row) for each row.")
        data = _pickle(item)
        if not is_payload:  # Only a key that changes its type repeats a pass.
            self._sink.write(_LENGTH.pack(len(data)) + data)
        self._num_read += 1
        return data


def _read_pickles(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while header := file.read(_LENGTH.size):
            yield file.read(*_LENGTH.unpack(header))


def _chunks(pickles: Iterator[bytes], size: ChunkSize, num_workers: int) -> Iterator[Chunk]:
    start = 0
    held: list[bytes] = []
    held_bytes = 0
    for data in pickles:
        held.append(data)
        held_bytes += len(data)
        # The length is unknown, so chunks grow slowly, or one worker might get most items.
        share = start // (MIN_CHUNKS_PER_WORKER * max(num_workers, 1))
        if len(held) >= min(size.num_items, share) or held_bytes >= CHUNK_BYTES:
            yield Chunk(range(start, start + len(held)), tuple(held))
            start += len(held)
            held = []
            held_bytes = 0
    if held:
        yield Chunk(range(start, start + len(held)), tuple(held))


def _unpickle(chunk: Chunk) -> Iterator[object]:
    return map(pickle.loads, chunk.pickles)


class _ItemPickler(pickle.Pickler):
    """Pickles a tensor without the larger one that it may be a row of, and from any device."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, memoryview):
            return bytes, (value.tobytes(),)
        if not is_instance_of(value, "torch", "Tensor") or value.is_sparse:
            return NotImplemented
        from tfbridge.batches.markers import PickledByValue

        if type(value).__module__.startswith("tfbridge"):  # Our own are pickled by value.
            return NotImplemented
        by_value = value.detach().cpu().as_subclass(PickledByValue)
        return by_value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _pickle(item: object) -> bytes:
    file = io.BytesIO()
    try:
        _ItemPickler(file, pickle.HIGHEST_PROTOCOL).dump(item)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InputError(
            f"the items of an iterable are pickled, and this one cannot be ({error}). Give plain "
            "values, such as a file's path in place of the open file."
        ) from None
    return file.getvalue()
