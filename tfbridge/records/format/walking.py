"""Walking through a file frame by frame, and describing any damage on the way.

A *frame* is a record's header, payload and footer. Reading, indexing and salvaging differ only in
what they take from each frame. The numba backend has a kernel for whole blocks, which leaves
anything doubtful to this walk.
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

Result = TypeVar("Result")


class _BadFrame(Exception):
    """A problem with the current frame, to which `walk` adds the location."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem


def walk(
    path: str,
    file: IO[bytes],
    take: Callable[[IO[bytes], bytes, int], Result],
    is_compressed: bool = False,
    offset: int = 0,
) -> Iterator[Result]:
    """Yield `take(file, header, length)` of each frame from `offset` on, or raise `DamagedFile`.

    `file` gives uncompressed bytes, and `take` must leave it at the end of the frame.
    """
    file_size = None
    if file.seekable():
        file_size = file.seek(0, os.SEEK_END)
        file.seek(offset)
    record = 0
    length = 0  # Of the current payload, once its header has passed the check.
    try:
        while header := file.read(HEADER.size):
            if problem := framing.header_problem(header):
                if offset == 0:
                    foreign.refuse_foreign_file(path, header + file.read(SNIFF_SIZE))
                    problem = foreign.describe_bad_start(header) or problem
                raise _BadFrame(problem)
            length, _ = HEADER.unpack(header)
            if file_size is not None and offset + length + OVERHEAD > file_size:
                bytes_left = file_size - offset - HEADER.size
                raise _BadFrame(framing.truncation_problem(length + FOOTER.size, bytes_left))
            yield take(file, header, length)
            record += 1
            offset += length + OVERHEAD
            length = 0
    except (_BadFrame, DamagedFile) as error:  # The second comes from a compressed stream.
        location = describe_record(path, record, offset, is_compressed)
        raise DamagedFile.at(location, error.problem, length) from None


def frame_size(file: IO[bytes], _header: bytes, length: int) -> int:
    """Skip a frame's payload, and return the size of the frame."""
    file.seek(length + FOOTER.size, os.SEEK_CUR)
    return length + OVERHEAD


def read_frame(file: IO[bytes], header: bytes, length: int) -> bytes:
    """Return all bytes of a frame, for the caller to check."""
    payload, footer = _read_payload_and_footer(file, length)
    return b"".join((header, payload, footer))


def checked_payload(file: IO[bytes], _header: bytes, length: int) -> bytes:
    """Read a frame's payload, and check its CRC."""
    payload, footer = _read_payload_and_footer(file, length)
    if problem := framing.payload_problem(payload, footer):
        raise _BadFrame(problem)
    return payload


def _read_payload_and_footer(file: IO[bytes], length: int) -> tuple[bytes, bytes]:
    if length > limits.current["record_bytes"]:
        raise _BadFrame(
            str(limits.exceeded_error("record_bytes", f"a header that claims {length}"))
        )
    payload = file.read(length)
    footer = file.read(FOOTER.size)
    if len(footer) < FOOTER.size:
        num_read = len(payload) + len(footer)
        raise _BadFrame(framing.truncation_problem(length + FOOTER.size, num_read))
    return payload, footer
