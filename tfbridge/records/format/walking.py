"""The walk from one frame of a file to the next, which words every kind of damage.

Reading, indexing and salvaging differ only in what they take from each frame. The numba backend
has a kernel for whole blocks, which leaves anything doubtful to this walk.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

from tfbridge import limits
from tfbridge.errors import DamagedFile, describe_record
from tfbridge.records.format import foreign, framing
from tfbridge.records.format.framing import FOOTER, HEADER, OVERHEAD
from tfbridge.records.format.sniffing import SNIFF_SIZE

Taken = TypeVar("Taken")


class _Problem(Exception):
    """What is wrong with the frame at which the walk stands."""


def walk(
    path: str,
    file: IO[bytes],
    take: Callable[[IO[bytes], bytes, int], Taken],
    is_compressed: bool = False,
    offset: int = 0,
) -> Iterator[Taken]:
    """Yield `take(file, header, length)` of each frame from `offset` on, or raise `DamagedFile`.

    `file` gives uncompressed bytes, and `take` must leave it at the end of the frame.
    """
    size, record, length = None, 0, 0
    if file.seekable():
        size = file.seek(0, os.SEEK_END)
        file.seek(offset)
    try:
        while header := file.read(HEADER.size):
            if problem := framing.header_problem(header):
                if offset == 0:
                    foreign.refuse(path, header + file.read(SNIFF_SIZE))
                    problem = foreign.unknown_start(header) or problem
                raise _Problem(problem)
            length = HEADER.unpack(header)[0]
            if size is not None and offset + length + OVERHEAD > size:
                raise _Problem(framing.cut_short(length + FOOTER.size, size - offset - HEADER.size))
            yield take(file, header, length)
            record, offset, length = record + 1, offset + length + OVERHEAD, 0
    except (_Problem, DamagedFile) as error:
        problem = getattr(error, "problem", str(error))
        raise DamagedFile.at(
            describe_record(path, record, offset, is_compressed), problem, length
        ) from None


def frame_size(file: IO[bytes], _header: bytes, length: int) -> int:
    """The size of a frame, whose payload is not read."""
    file.seek(length + FOOTER.size, os.SEEK_CUR)
    return length + OVERHEAD


def whole_frame(file: IO[bytes], header: bytes, length: int) -> bytes:
    """The bytes of a frame, for the caller to check."""
    return b"".join((header, *_payload_and_footer(file, length)))


def checked_payload(file: IO[bytes], _header: bytes, length: int) -> bytes:
    """The payload of a frame, which has passed its CRC."""
    payload, footer = _payload_and_footer(file, length)
    if problem := framing.payload_problem(payload, footer):
        raise _Problem(problem)
    return payload


def _payload_and_footer(file: IO[bytes], length: int) -> tuple[bytes, bytes]:
    if length > limits.current["record_bytes"]:
        raise _Problem(limits.refusal("record_bytes", f"a header that claims {length}"))
    payload, footer = file.read(length), file.read(FOOTER.size)
    if len(footer) < FOOTER.size:
        raise _Problem(framing.cut_short(length + FOOTER.size, len(payload) + len(footer)))
    return payload, footer
