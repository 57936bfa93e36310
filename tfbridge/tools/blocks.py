"""Copying records or CSV rows in blocks, with no Python step for each one.

A block is a run of consecutive items, which are records or rows. A frame is a record as it is
stored: a header, the payload and a footer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Bytes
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
_UNKNOWN_SIZE = 2**62  # For the content of a compressed shard.


def frame_blocks(shard: Shard) -> Iterator[Payloads]:
    """Yield a shard's frames in checked blocks, whose buffers hold nothing else."""
    backend = backend_for(shard.size)
    framer = Backend(backend).framer()
    parser = Backend(backend).parser()
    content_size = _UNKNOWN_SIZE if shard.compression else shard.size
    max_length = min(limits.current["record_bytes"], content_size)

    partial_frame = np.empty(0, np.uint8)  # What follows the last whole frame that was read.
    buffer_size = _BLOCK_BYTES
    with shard.open() as file:
        try:
            while True:
                buffer = np.empty(buffer_size, np.uint8)
                num_kept = len(partial_frame)
                buffer[:num_kept] = partial_frame
                num_read = file.readinto(buffer.data[num_kept:])  # type: ignore[attr-defined]
                if not num_read:
                    break
                buffer = buffer[: num_kept + num_read]

                ends = framer.frame_ends(buffer)
                boundaries = np.concatenate([[0], ends])
                frames = Payloads.framed(buffer[: boundaries[-1]], boundaries)
                frame_bounds(np.diff(boundaries))  # Raises if a frame's size is not allowed.
                parser.check(frames)

                partial_frame = buffer[boundaries[-1] :]
                buffer_size = _BLOCK_BYTES + _whole_frame_size(partial_frame, shard, max_length)
                if len(ends):
                    yield frames
        except (RowError, DamagedFile):
            _raise_damage(shard)
    if len(partial_frame):
        _raise_damage(shard)


def _whole_frame_size(partial_frame: Bytes, shard: Shard, max_length: int) -> int:
    """Return the size of the frame that starts with these bytes, or 0 if its header is cut off."""
    header = partial_frame[: HEADER.size].tobytes()
    if len(header) < HEADER.size:
        return 0
    length: int = HEADER.unpack(header)[0]
    if framing.header_problem(header) or length > max_length:
        _raise_damage(shard)
    return length + OVERHEAD


def _raise_damage(shard: Shard) -> NoReturn:
    """Raise the error for a damaged shard, by reading it again one record at a time.

    `read_file` has a message for every kind of damage, with its place.
    """
    for _ in read_file(shard.path):
        pass
    raise CorruptRecordError(f"{shard.path} changed while it was read. Run the command again.")


class Block(NamedTuple):
    """A run of `size` items. `encode(first, stop)` gives the bytes of a range of them."""

    size: int
    encode: Callable[[int, int], bytes | memoryview]


def frames_block(frames: Payloads) -> Block:
    """Return a block of TFRecord frames, which are copied as they are."""
    data = frames.buffer.data
    starts = frames.starts - HEADER.size
    ends = frames.ends + FOOTER.size
    return Block(len(starts), lambda first, stop: data[starts[first] : ends[stop - 1]])


def rows_block(rows: list[str]) -> Block:
    """Return a block of CSV rows, which are written in UTF-8 with LF line ends."""
    return Block(len(rows), lambda first, stop: ("\n".join(rows[first:stop]) + "\n").encode())


def record_blocks(shards: Sequence[Shard]) -> Iterator[Block]:
    """Yield the checked records of all the shards, in order, as blocks."""
    for shard in shards:
        for frames in frame_blocks(shard):
            yield frames_block(frames)


def count(blocks: Iterable[Block]) -> int:
    """Return the number of items in the blocks, showing a progress bar."""
    total = 0
    with progress("Counting", None, " records") as bar:
        for block in blocks:
            total += block.size
            bar.update(block.size)
    return total


def write_blocks(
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
    block = rows_block([])
    position = 0  # Of the block's first item that is not written yet.
    with progress("Writing", sum(sizes), " records") as bar:
        for file_index, num_missing in enumerate(sizes):
            sink = output.sink(file_index, compression)
            sink.write(header)
            while num_missing:
                while position == block.size:
                    next_block = next(blocks, None)
                    if next_block is None:
                        raise InputError(CHANGED)
                    block = next_block
                    position = 0
                num_taken = min(num_missing, block.size - position)
                sink.write(block.encode(position, position + num_taken))
                position += num_taken
                num_missing -= num_taken
                bar.update(num_taken)
            sink.close()
    num_unwritten = block.size - position + sum(later_block.size for later_block in blocks)
    if num_unwritten != left_out:
        raise InputError(CHANGED)
