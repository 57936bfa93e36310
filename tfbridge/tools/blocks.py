"""Streaming a file as blocks of whole, checked frames, with no Python step for each record."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from tfbridge import limits
from tfbridge.backends.selection import load_framer, load_parser, resolve_backend
from tfbridge.errors import CorruptRecordError, DamagedFile, RowError
from tfbridge.records.format import framing
from tfbridge.records.format.framing import HEADER, OVERHEAD
from tfbridge.records.format.payloads import Payloads, frame_bounds
from tfbridge.records.format.reading import read_file
from tfbridge.records.format.shard import Shard

_BLOCK_BYTES = 1 << 20
# Below this, loading Numba takes longer than it saves.
_SMALL_FILE = 1 << 18


def frame_blocks(shard: Shard) -> Iterator[Payloads]:
    """Yield a shard's frames in checked blocks, whose buffers hold nothing else."""
    backend = "python" if shard.size < _SMALL_FILE else resolve_backend("auto")
    framer, parser = load_framer(backend), load_parser(backend)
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
