"""Copying records or rows in blocks, with no Python step for each one."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tfbridge import limits
from tfbridge.backends.selection import Backend, backend_for
from tfbridge.errors import CHANGED, CorruptRecordError, DamagedFile, InputError, RowError
from tfbridge.records.format import framing
from tfbridge.records.format.framing import FOOTER, HEADER, OVERHEAD
from tfbridge.records.format.payloads import Payloads, frame_bounds
from tfbridge.records.format.reading import read_file
from tfbridge.records.format.shard import Shard
from tfbridge.storage.staging import OutputSet
from tfbridge.tools.common import progress

_BLOCK_BYTES = 1 << 20


def frame_blocks(shard: Shard) -> Iterator[Payloads]:
    """Yield a shard's frames in checked blocks, whose buffers hold nothing else."""
    backend = backend_for(shard.size)
    framer, parser = Backend(backend).framer(), Backend(backend).parser()
    limit = min(limits.current["record_bytes"], 2**62 if shard.compression else shard.size)
    with shard.open() as file:
        rest, size = np.empty(0, np.uint8), _BLOCK_BYTES
        try:
            while True:
                buffer = np.empty(size, np.uint8)
                buffer[: len(rest)] = rest
                if not (count := file.readinto(buffer.data[len(rest) :])):  # type: ignore[attr-defined]
                    break
                buffer = buffer[: len(rest) + count]
                ends = framer.frame_ends(buffer)
                cuts = np.concatenate([[0], ends])
                frames = Payloads.framed(buffer[: cuts[-1]], cuts)
                frame_bounds(np.diff(cuts))
                parser.check(frames)
                rest, size = buffer[cuts[-1] :], _BLOCK_BYTES
                if len(header := rest[: HEADER.size].tobytes()) == HEADER.size:
                    length = HEADER.unpack(header)[0]
                    if framing.header_problem(header) or length > limit:
                        _explain(shard)
                    size += length + OVERHEAD
                if len(ends):
                    yield frames
        except (RowError, DamagedFile):
            _explain(shard)
    if len(rest):
        _explain(shard)


def _explain(shard: Shard) -> NoReturn:
    """Raise the error for a damaged shard, by reading it again one record at a time.

    `read_file` has a message for every kind of damage, with its place.
    """
    collections.deque(read_file(shard.path), 0)
    raise CorruptRecordError(f"{shard.path} changed while it was read. Run the command again.")


class Block(NamedTuple):
    """A run of `size` records or rows. `encoded(first, stop)` gives the bytes of some of them."""

    size: int
    encoded: Callable[[int, int], Any]


def frames_block(frames: Payloads) -> Block:
    """Return a block of TFRecord frames, which are copied as they are."""
    data, starts, ends = frames.buffer.data, frames.starts - HEADER.size, frames.ends + FOOTER.size
    return Block(len(starts), lambda first, stop: data[starts[first] : ends[stop - 1]])


def rows_block(rows: list[str]) -> Block:
    """Return a block of CSV rows, which are written in UTF-8 with LF line ends."""
    return Block(len(rows), lambda first, stop: ("\n".join(rows[first:stop]) + "\n").encode())


def record_blocks(shards: Sequence[Shard]) -> Iterator[Block]:
    """Yield the checked records of all the shards, in order, as blocks."""
    return (frames_block(frames) for shard in shards for frames in frame_blocks(shard))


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
    block, used = rows_block([]), 0
    with progress("Writing", sum(sizes), " records") as bar:
        for number, wanted in enumerate(sizes):
            sink = output.sink(number, compression)
            sink.write(header)
            while wanted:
                while used == block.size:
                    if (following := next(blocks, None)) is None:
                        raise InputError(CHANGED)
                    block, used = following, 0
                taken = min(wanted, block.size - used)
                sink.write(block.encoded(used, used + taken))
                used, wanted = used + taken, wanted - taken
                bar.update(taken)
            sink.close()
    if block.size - used + sum(rest.size for rest in blocks) != left_out:
        raise InputError(CHANGED)
