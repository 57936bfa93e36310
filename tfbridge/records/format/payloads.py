"""A batch of records in one buffer: what sources give, and decoders take."""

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
        """The payloads of the frames that lie between these bounds."""
        return cls(buffer, cuts[:-1] + HEADER.size, cuts[1:] - FOOTER.size)

    @classmethod
    def joined(cls, payloads: Sequence[Any]) -> Payloads:
        """A copy of payloads that were checked before."""
        cuts = run_bounds(list(map(len, payloads)))
        return cls(np.frombuffer(bytearray().join(payloads), np.uint8), cuts[:-1], cuts[1:])

    def spans(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), self.ends.tolist())

    def copies(self) -> list[bytes]:
        data = self.buffer.data
        return [bytes(data[start:end]) for start, end in self.spans()]


class DamagedFrames(RowError):
    """The first row of a batch that failed its check, with all the `errors` by row.

    It keeps the `payloads`, so that the intact ones need not be read again.
    """

    def __init__(self, payloads: Payloads, errors: dict[int, CorruptRecordError]) -> None:
        super().__init__(*next(iter(errors.items())))
        self.payloads, self.errors = payloads, errors


def frame_bounds(sizes: Ints) -> Ints:
    """The bounds of frames of these sizes. Raises `RowError` for one that must not be read."""
    if len(sizes) and sizes.max() - OVERHEAD > limits.current["record_bytes"]:
        row = int(sizes.argmax())
        raise RowError(row, limits.refusal("record_bytes", sizes[row] - OVERHEAD))
    if len(sizes) and sizes.min() < OVERHEAD:  # Only the index of a damaged file has these.
        problem = f"expected a record, found {sizes.min()} bytes of a damaged file. {RESTORE}"
        raise RowError(int(sizes.argmin()), CorruptRecordError(problem))
    return run_bounds(sizes)


def admitted(sizes: Ints) -> Ints:
    """The sizes of frames, with 0 for those that are over the limit and so are never read."""
    return np.where(sizes - OVERHEAD > limits.current["record_bytes"], 0, sizes)
