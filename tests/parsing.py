"""Random Examples, and the backends' parsers applied to payloads in memory."""

import struct

import numpy as np
from hypothesis import strategies as st
from support import delimited, framed, varint

from tfbridge.records.format.payloads import Payloads

DTYPES = {
    "int": "int64",
    "float": "float32",
    "bytes": "bytes",
    "": "int64",
    "clé/" * 40: "bytes",
    "floats": "float32",
}
VALUES = {
    "int64": st.integers(-(2**63), 2**63 - 1),
    "float32": st.floats(width=32, allow_nan=False),
    "bytes": st.binary(max_size=8) | st.binary(min_size=130, max_size=140),
}


def values_of(dtype):
    """None is a feature with no kind set."""
    return st.none() | st.lists(VALUES[dtype], max_size=20)


@st.composite
def examples(draw):
    keys = draw(st.lists(st.sampled_from(list(DTYPES)), unique=True))
    return {key: draw(values_of(DTYPES[key])) for key in keys}


@st.composite
def encodings(draw):
    """Valid Examples as any writer may spell them: unpacked, split, reordered, with duplicates."""

    def feature(dtype, values):
        if values is None:
            return b""
        if dtype == "bytes":
            return delimited(1, b"".join(delimited(1, value) for value in values))
        if dtype == "float32":
            number, tag, parts = 2, b"\x0d", [struct.pack("<f", value) for value in values]
        else:
            number, tag, parts = 3, b"\x08", [varint(value % 2**64) for value in values]
        cut = draw(st.integers(0, len(parts)))
        styles = [
            delimited(1, b"".join(parts)),
            b"".join(tag + part for part in parts),
            delimited(1, b"".join(parts[:cut])) + delimited(1, b"".join(parts[cut:])),
        ]
        return delimited(number, draw(st.sampled_from(styles)))

    def section(example):
        entries = (
            [delimited(1, key.encode()), delimited(2, feature(DTYPES[key], values))]
            for key, values in example.items()
        )
        ordered = (draw(st.permutations(entry)) for entry in entries)
        return delimited(1, b"".join(delimited(1, b"".join(entry)) for entry in ordered))

    unknown = draw(st.sampled_from([b"", b"", b"", b"\x18\x05", delimited(100, b"later")]))
    return b"".join(map(section, draw(st.lists(examples(), max_size=2)))) + unknown


def frames_of(payloads):
    frames = [framed(payload) for payload in payloads]
    bounds = np.cumsum([0, *map(len, frames)])
    return Payloads(
        np.frombuffer(bytearray(b"".join(frames)), "u1"), bounds[:-1] + 12, bounds[1:] - 4
    )


def parsed(parser, payloads, specs, all_keys=False):
    """For each key, each record's values as `comparable` gives them, or None if it has none."""
    frames = frames_of(payloads)
    parser.check(frames)
    result = {}
    for key, column in parser.parse(frames, specs, all_keys).items():
        rows = np.split(column.values, np.cumsum(column.lengths)[:-1])
        if column.dtype == "bytes":
            rows = [[frames.buffer[start:end].tobytes() for start, end in row] for row in rows]
        result[key] = [comparable(row) if has else None for row, has in zip(rows, column.present)]
    return result


def comparable(values):
    """Numbers as their dtype and bits, so that NaN equals itself and -0.0 differs from 0.0."""
    return (values.dtype.name, values.tobytes()) if isinstance(values, np.ndarray) else values
