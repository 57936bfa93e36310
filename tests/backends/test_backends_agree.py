"""The fast parsers take ordinary input themselves, and never disagree with the reference."""

import platform

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parsing import DTYPES, comparable, encodings, examples, frames_of, parsed
from support import BACKENDS

from tfbridge import VarLen, encode_example, encode_sequence_example
from tfbridge.backends.numba import crc as numba_crc
from tfbridge.backends.python import parser as numpy_parser
from tfbridge.backends.python import reference as python_parser
from tfbridge.backends.selection import Backend
from tfbridge.errors import RowError

SPECS = {key: VarLen(dtype) for key, dtype in DTYPES.items()}


@pytest.fixture(params=BACKENDS)
def parser(request, monkeypatch):
    monkeypatch.setattr(numpy_parser, "_MIN_BYTES", 0)
    monkeypatch.setattr(numpy_parser, "_MIN_SPANS_PER_STEP", 0)
    return Backend(request.param).parser()


def outcome(parser, payloads, all_keys):
    try:
        return parsed(parser, payloads, SPECS, all_keys)
    except RowError as failure:
        return failure.row, type(failure.error), str(failure.error)


@pytest.mark.slow
@given(st.lists(examples(), min_size=1, max_size=5), st.booleans())
def test_ordinary_records_never_fall_back_to_the_reference(parser, batch, all_keys):
    payloads = [encode_example(example) for example in batch]
    expected = outcome(python_parser, payloads, all_keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(python_parser, "parse")
        assert outcome(parser, payloads, all_keys) == expected


@given(encodings(), st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3))
def test_mutated_records_give_the_same_values_or_the_same_error(parser, payload, mutations):
    mutated = bytearray(payload)
    for position, byte in mutations if payload else ():
        mutated[position % len(mutated)] = byte
    for all_keys in False, True:
        payloads = [b"", bytes(mutated), payload]
        expected = outcome(python_parser, payloads, all_keys)
        assert outcome(parser, payloads, all_keys) == expected


def test_every_change_of_one_byte_gives_the_same_values_or_the_same_error(parser):
    whole = encode_example({"int": [1, -2, 300], "float": [0.5], "bytes": [b"ab", b""], "x": 1})
    for position in range(len(whole)):
        for byte in 0, 1, 2, 8, 10, 13, 18, 26, 127, 128, 255, whole[position] ^ 1:
            payloads = [whole[:position] + bytes([byte]) + whole[position + 1 :], whole[:position]]
            for payload in payloads:
                expected = outcome(python_parser, [payload], False)
                assert outcome(parser, [payload], False) == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the CRC kernel uses SSE 4.2")
def test_the_crc_kernel_passes_intact_frames_of_every_length():
    rng = np.random.default_rng(0)
    frames = frames_of([rng.bytes(size) for size in [*range(40), 255, 256, 70_000]])
    assert numba_crc.all_intact(*frames)
    frames.buffer[-5] ^= 1
    assert not numba_crc.all_intact(*frames)


def test_every_changed_bit_of_a_frame_is_noticed(parser):
    frames = frames_of([b"", b"abc", bytes(20), b"abc"])
    for position in range(len(frames.buffer)):
        frames.buffer[position] ^= 1 << position % 8
        with pytest.raises(RowError) as failure:
            parser.check(frames)
        assert failure.value.row == np.searchsorted(frames.ends + 4, position, "right")
        frames.buffer[position] ^= 1 << position % 8


def test_keys_that_are_nearly_alike_are_told_apart(parser):
    stem = "image/object/bbox/ymin"
    keys = [stem[:size] + end for size in range(len(stem)) for end in ("", "\0", "x")]
    keys = list(dict.fromkeys([*keys, *(stem[:at] + "?" + stem[at + 1 :] for at in range(22))]))
    payloads = [encode_example({key: number for number, key in enumerate(keys)})] * 2
    for wanted in keys, keys[::2], keys[1::2]:
        specs = dict.fromkeys(wanted, VarLen("int64"))
        assert parsed(parser, payloads, specs) == parsed(python_parser, payloads, specs)


def lists_outcome(parser, payloads):
    frames = frames_of(payloads)
    try:
        columns = parser.parse_lists(frames, DTYPES)
    except RowError as failure:
        return failure.row, type(failure.error), str(failure.error)
    found = {}
    for key, ((dtype, values, lengths, has_kind, _), counts, present) in columns.items():
        stored = [frames.buffer[a:b].tobytes() for a, b in values] if dtype == "bytes" else values
        found[key] = comparable(stored), *(a.tolist() for a in (lengths, has_kind, counts, present))
    return found


@pytest.mark.slow
@given(st.lists(st.lists(examples(), max_size=4), min_size=1, max_size=3))
def test_ordinary_feature_lists_never_fall_back_to_the_reference(parser, batch):
    payloads = [
        encode_sequence_example(
            {"int": 1}, {k: [s.get(k) for s in steps] for k in set().union(*steps)}
        )
        for steps in batch
    ]
    expected = lists_outcome(python_parser, payloads)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(python_parser, "parse_lists")
        assert lists_outcome(parser, payloads) == expected


def test_every_change_of_one_byte_in_feature_lists(parser):
    lists = {"int": [[1, 300], None], "float": [[0.5]], "bytes": [[b"ab", b""]], "x": [[1]]}
    whole = encode_sequence_example({"int": 1}, lists)
    for position in range(len(whole)):
        for byte in 0, 1, 2, 8, 10, 13, 18, 26, 127, 128, 255, whole[position] ^ 1:
            payloads = [whole, whole[:position] + bytes([byte]) + whole[position + 1 :]]
            assert lists_outcome(parser, payloads) == lists_outcome(python_parser, payloads)


@pytest.mark.parametrize("most_bits", [7, 21, 56, 57, 64])
def test_long_runs_of_numbers_of_every_length(parser, most_bits):
    rng = np.random.default_rng(most_bits)
    words = rng.integers(0, 2**64, 20_000, np.uint64) >> rng.integers(
        64 - most_bits, 64, 20_000, "u8"
    )
    rows = np.split(words.view(np.int64), np.cumsum(np.arange(1, 190)))
    # One long number among short ones, at every distance from the end of a chunk of bytes.
    rows += [
        np.array([1] * before + [(1 << most_bits - 1) - 1, -1] + [300] * 40) for before in range(70)
    ]
    frames = frames_of([encode_example({"int": row}) for row in rows])
    column = parser.parse(frames, {"int": VarLen("int64")}, False)["int"]
    assert column.lengths.tolist() == list(map(len, rows))
    assert np.array_equal(column.values, np.concatenate(rows))


@pytest.mark.slow
def test_every_change_of_one_byte_in_single_values(parser):
    for number in 5, 300, 2**55, 2**56:
        whole = encode_example({"int": number, "float": 0.5, "bytes": b"ab"})
        for position in range(len(whole)):
            for byte in 0, 1, 4, 8, 10, 18, 26, 128, whole[position] ^ 0x80, whole[position] ^ 1:
                payloads = [whole[:position] + bytes([byte]) + whole[position + 1 :], whole]
                assert outcome(parser, payloads, False) == outcome(python_parser, payloads, False)
