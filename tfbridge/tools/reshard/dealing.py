"""Copying a stream of records or rows, in order, into files of given sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tfbridge.errors import InputError
from tfbridge.records.format.framing import FOOTER, HEADER
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.shard import Shard
from tfbridge.storage.sink import Sink
from tfbridge.storage.staging import OutputSet
from tfbridge.tools.blocks import frame_blocks
from tfbridge.tools.common import progress


class Block(Protocol):
    """A run of `size` records or rows. `encoded` returns the bytes to write for a slice of them."""

    @property
    def size(self) -> int: ...

    def encoded(self, first: int, stop: int) -> Any: ...


class RecordBlock(NamedTuple):
    """A `Block` of checked TFRecord frames, which are copied as they are."""

    frames: Payloads

    @property
    def size(self) -> int:
        return len(self.frames.starts)

    def encoded(self, first: int, stop: int) -> memoryview:
        buffer, starts, ends = self.frames
        return buffer.data[starts[first] - HEADER.size : ends[stop - 1] + FOOTER.size]


class RowBlock(NamedTuple):
    """A `Block` of CSV rows, which are written in UTF-8 with LF line ends."""

    rows: list[str]

    @property
    def size(self) -> int:
        return len(self.rows)

    def encoded(self, first: int, stop: int) -> bytes:
        return ("\n".join(self.rows[first:stop]) + "\n").encode()


def record_blocks(shards: Sequence[Shard]) -> Iterator[Block]:
    """Yield the records of all the shards, in order, as blocks."""
    return (RecordBlock(frames) for shard in shards for frames in frame_blocks(shard))


def count(blocks: Iterable[Block]) -> int:
    """Return the number of records or rows in the blocks, showing a progress bar."""
    total = 0
    with progress("Counting", None, " records") as bar:
        for block in blocks:
            total += block.size
            bar.update(block.size)
    return total


def deal(
    blocks: Iterator[Block],
    sizes: Sequence[int],
    output: OutputSet,
    compression: str | None,
    header: bytes = b"",
    left_out: int = 0,
) -> None:
    """Write the blocks' items, in order, to staged files of `sizes` items each.

    Each file starts with `header`. The blocks must hold `sum(sizes) + left_out` items.
    """
    changed = InputError("the input changed while it was read. Run the command again.")
    block: Block = RowBlock([])
    used = 0
    with progress("Writing", sum(sizes), " records") as bar:
        for number, wanted in enumerate(sizes):
            sink = Sink(output.staged(number), compression)
            sink.write(header)
            while wanted:
                while used == block.size:
                    if (following := next(blocks, None)) is None:
                        raise changed
                    block, used = following, 0
                taken = min(wanted, block.size - used)
                sink.write(block.encoded(used, used + taken))
                used, wanted = used + taken, wanted - taken
                bar.update(taken)
            sink.close()
    if block.size - used + sum(rest.size for rest in blocks) != left_out:
        raise changed
