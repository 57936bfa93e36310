"""A batch of records in one buffer: what sources give, and decoders take.

A record's *frame* is its payload together with the header and footer that a file has around it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Bytes, Ints, run_bounds
from tfbridge.errors import RESTORE, CorruptRecordError, RowError
from tfbridge.records.format.framing import FOOTER, HEADER, OVERHEAD


class Payloads(NamedTuple):
    """Records in a buffer of their own, where payload i is `buffer[starts[i]:ends[i]]`.

    Those that come from a file have their frames around them, so that they can be checked.
    """

    buffer: Bytes
    starts: Ints
    ends: Ints

    @classmethod
    def framed(cls, buffer: Bytes, cuts: Ints) -> Payloads:
        """Return the payloads of the frames that lie from each of `cuts` to the next."""
        return cls(buffer, cuts[:-1] + HEADER.size, cuts[1:] - FOOTER.size)

    @classmethod
    def joined(cls, payloads: Sequence[Any]) -> Payloads:
        """Copy bytes-like payloads, which were checked before, into one buffer with no frames."""
        bounds = run_bounds(list(map(len, payloads)))
        return cls(np.frombuffer(bytearray().join(payloads), np.uint8), bounds[:-1], bounds[1:])

    def spans(self) -> Iterator[tuple[int, int]]:
        """Yield each payload's start and end."""
        return zip(self.starts.tolist(), self.ends.tolist())

    def copies(self) -> list[bytes]:
        """Return each payload as bytes."""
        data = self.buffer.data
        return [bytes(data[start:end]) for start, end in self.spans()]


class DamagedFrames(RowError):
    """The error of the first row of a batch that failed its check, with all the `errors` by row.

    It keeps the `payloads`, so that the intact ones need not be read again.
    """

    def __init__(self, payloads: Payloads, errors: dict[int, CorruptRecordError]) -> None:
        first_row = next(iter(errors))
        super().__init__(first_row, errors[first_row])
        self.payloads = payloads
        self.errors = errors


def frame_bounds(sizes: Ints) -> Ints:
    """Return the bounds of frames of these sizes, or raise `RowError` for one not to be read."""
    if len(sizes) and sizes.max() - OVERHEAD > limits.current["record_bytes"]:
        row = int(sizes.argmax())
        raise RowError(row, limits.exceeded_error("record_bytes", sizes[row] - OVERHEAD))
    if len(sizes) and sizes.min() < OVERHEAD:  # Only the index of a damaged file has these.
        problem = f"expected a record, found {sizes.min()} bytes of a damaged file. {RESTORE}"
        raise RowError(int(sizes.argmin()), CorruptRecordError(problem))
    return run_bounds(sizes)


def readable_sizes(sizes: Ints) -> Ints:
    """Return the sizes of frames, with 0 for those that are over the limit and so are not read."""
    return np.where(sizes - OVERHEAD > limits.current["record_bytes"], 0, sizes)
