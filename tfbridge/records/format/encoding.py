"""Turning records into the bytes that a file holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from tfbridge.arrays import run_bounds
from tfbridge.errors import ArgumentError
from tfbridge.example.encode import encode_with_dtypes
from tfbridge.example.losses import KeyTypes
from tfbridge.records.format import framing
from tfbridge.records.format.payloads import Payloads


def frame_record(record: bytes | Mapping[str, object], key_types: KeyTypes | None = None) -> bytes:
    """Return a record as a file holds it, between its header and its footer.

    A mapping is encoded as an Example, whose dtypes must agree with those in `key_types`.
    """
    if isinstance(record, Mapping):
        payload, dtypes = encode_with_dtypes(record)
        if key_types is not None:
            key_types.add(dtypes)
    elif isinstance(record, (bytes, bytearray, memoryview)):
        payload = bytes(record)
    else:
        raise ArgumentError(
            f"a record is bytes or a mapping of features, not {type(record).__name__}"
        )
    return b"".join([framing.header_for(len(payload)), payload, framing.footer_for(payload)])


def frame_records(records: Iterable[bytes | Mapping[str, object]]) -> Payloads:
    """Return the frames of these records, end to end in one buffer."""
    frames = list(map(frame_record, records))
    buffer = np.frombuffer(bytearray().join(frames), np.uint8)
    return Payloads.framed(buffer, run_bounds(list(map(len, frames))))
