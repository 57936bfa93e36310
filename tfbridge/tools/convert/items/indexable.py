"""The source of rows for any dataset with a length and indexes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Protocol

from tfbridge.errors import add_location
from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.items.chunks import (
    MAX_CHUNK_ITEMS,
    MIN_CHUNKS_PER_WORKER,
    Chunk,
    ChunkReader,
    ChunkSize,
    default_workers,
    read_chunks,
)
from tfbridge.tools.convert.items.rows import RowMaker, describe_item
from tfbridge.tools.convert.sources import Source, Tasks

_MIN_ITEMS_PER_WORKER = 32


class Indexable(Protocol):
    """A map-style dataset. It may also have PyTorch's `__getitems__`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


def indexable_source(
    dataset: Indexable,
    row_maker: RowMaker,
    num_workers: int | None,
    max_chunk_items: int = MAX_CHUNK_ITEMS,
) -> Source:
    """Return the source that reads a dataset. With no `num_workers`, its size decides them."""
    num_items = len(dataset)
    has_function = row_maker.function is not None
    if num_workers is None:  # A function may take long, even on few items.
        min_items = 1 if has_function else _MIN_ITEMS_PER_WORKER
        num_workers = default_workers(num_items // min_items)
    if num_workers:
        share = num_items // (MIN_CHUNKS_PER_WORKER * num_workers)
        max_chunk_items = min(max_chunk_items, share)

    def make_tasks(choices: Choices) -> Tasks:
        reader = ChunkReader(functools.partial(_read_items, dataset), row_maker, choices)
        size = ChunkSize(max_chunk_items)
        return read_chunks(reader, _chunks(num_items, size), size, num_workers)

    return Source(row_maker.source_name, None if has_function else num_items, make_tasks)


def _chunks(num_items: int, size: ChunkSize) -> Iterator[Chunk]:
    start = 0
    while start < num_items:
        stop = min(start + size.num_items, num_items)
        yield Chunk(range(start, stop))
        start = stop


def _read_items(dataset: Indexable, chunk: Chunk) -> Iterator[object]:
    get_items = getattr(dataset, "__getitems__", None)
    if callable(get_items):
        yield from get_items(list(chunk.numbers))
        return
    for number in chunk.numbers:
        try:
            item = dataset[number]
        except Exception as error:
            add_location(error, describe_item(number), "reading")
            raise
        yield item
