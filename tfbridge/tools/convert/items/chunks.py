"""Reading a source's items in *chunks*, which are runs that each make one batch, on processes."""

from __future__ import annotations

import contextlib
import functools
import pickle
import warnings
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, Union

from tfbridge.errors import ArgumentError, TFBridgeError
from tfbridge.host import upstream
from tfbridge.host.cores import allowed_cores
from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.columns import Batch
from tfbridge.tools.convert.items.rows import SOURCE_NAME, RowMaker
from tfbridge.tools.convert.sources import Tasks
from tfbridge.tools.specs import IMAGE_KINDS

T = TypeVar("T")

MAX_WORKERS = 64
CHUNK_BYTES = 4 << 20
MAX_CHUNK_ITEMS = 1024
MIN_CHUNKS_PER_WORKER = 4
_MAX_IMAGE_ITEMS = 32  # Each image may hold a file open, and far more memory than its PNG.


class Chunk(NamedTuple):
    """The numbers of some items and, if a worker cannot get them by number, their pickles."""

    numbers: range
    pickles: tuple[bytes, ...] = ()


_Result = Union[tuple[range, Batch], TFBridgeError]


class ChunkSize:
    """How many items the next chunk should have. It doubles, until batches hold enough bytes."""

    def __init__(self, max_items: int = MAX_CHUNK_ITEMS) -> None:
        self.num_items = 1
        self._max_items = max_items

    def adapt_to(self, numbers: range, batch: Batch) -> None:
        """Choose the size, from the batch that the items of these numbers made."""
        num_fitting = CHUNK_BYTES * len(numbers) // max(batch.num_bytes, 1)
        if any(stats.encodings & IMAGE_KINDS for _, stats in batch.stats):
            self._max_items = min(self._max_items, _MAX_IMAGE_ITEMS)
        self.num_items = max(min(2 * self.num_items, num_fitting, self._max_items), 1)


@dataclass(frozen=True)
class ChunkReader:
    """A dataset whose indexes are chunks, and whose items are their numbers and their batches.

    Our errors are returned, because a DataLoader puts a traceback into the message of a raised one.
    """

    read_items: Callable[[Chunk], Iterable[object]]
    row_maker: RowMaker
    choices: Choices

    def __getitem__(self, chunk: Chunk) -> _Result:
        try:
            batch = self.row_maker.make_batch(self.choices, chunk.numbers, self.read_items(chunk))
        except TFBridgeError as error:
            return error
        return chunk.numbers, batch


def default_workers(most: int = MAX_WORKERS) -> int:
    """Return a worker for each core, up to `most`. It is 0 where one would only add its cost."""
    num_workers = min(allowed_cores(), most, MAX_WORKERS)
    return num_workers if num_workers > 1 else 0


def read_chunks(
    reader: ChunkReader, chunks: Iterable[Chunk], size: ChunkSize, num_workers: int
) -> Tasks:
    """Yield a task for each chunk that makes any rows, and adapt the `size` of the later ones."""
    if num_workers:
        results = _read_in_workers(reader, chunks, num_workers)
    else:
        results = (reader[chunk] for chunk in chunks)
    with contextlib.closing(results):
        for result in results:
            if isinstance(result, TFBridgeError):
                raise result
            numbers, batch = result
            size.adapt_to(numbers, batch)
            if batch.size:
                yield functools.partial(_identity, batch)  # The batch is read already.


def _read_in_workers(
    reader: ChunkReader, chunks: Iterable[Chunk], num_workers: int
) -> Generator[_Result, None, None]:
    """Yield the batches in order, from the workers of a DataLoader.

    A DataLoader seeds its workers, limits their threads, and notices when one dies.
    """
    import torch

    generator = torch.Generator().manual_seed(reader.row_maker.seed % 2**63)
    with warnings.catch_warnings():
        # PyTorch warns of more workers than cores. That warning has no type of its own.
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader: torch.utils.data.DataLoader[_Result] = torch.utils.data.DataLoader(
            reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=chunks,
            num_workers=num_workers,
            collate_fn=_identity,
            generator=generator,
        )
        try:
            batches = iter(loader)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ArgumentError(
                f"{SOURCE_NAME} or map cannot be sent to worker processes ({error}). Pass "
                "num_workers=0."
            ) from None
    try:
        yield from batches
    finally:
        upstream.end_workers(batches)


def _identity(value: T) -> T:
    return value
