"""Counting and decoding packed varints, 64 bytes at a time.

A varint has seven bits of the number in each byte, lowest first. The top bit of a byte, its
continuation bit, is set in all but the last. Vector instructions collect those bits for a chunk of
64 bytes into one mask, which shows where every number ends. So no branch depends on a number's
length, which cannot be predicted.
"""

from __future__ import annotations

from numpy import int64 as i64
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.bits import count_ones, load_little_endian, trailing_zeros
from tfbridge.backends.numba.primitives.vectors import WIDE, bits_of, load_wide

TOO_LONG = -1
CONTINUES = 0x80
CONTINUATION_BITS = u64(0x8080808080808080)  # Those of a word's eight bytes.

_WORD_BYTES = 8
_CHUNK_BYTES = 64
_MIN_CHUNK_BYTES = 16  # Fewer are decoded more quickly byte by byte.


@helper(inline=True)
def decode_word(word: u64) -> int:
    """Return the varint with which a little-endian word starts. It must end within the word."""
    last_bytes = ~word & CONTINUATION_BITS
    word &= last_bytes ^ (last_bytes - u64(1))  # Clears the bytes after the first of those.
    # Close the gaps between the groups of 7 bits, to make groups of 14, then 28, then one of 56.
    word = (word & u64(0x007F007F007F007F)) | ((word >> u64(1)) & u64(0x3F803F803F803F80))
    word = (word & u64(0x00003FFF00003FFF)) | ((word >> u64(2)) & u64(0x0FFFC0000FFFC000))
    word = (word & u64(0x000000000FFFFFFF)) | ((word >> u64(4)) & u64(0x00FFFFFFF0000000))
    return int(i64(word))


@helper(inline=True)
def _scan_chunk(data: Bytes, start: int, end: int) -> tuple[u64, u64]:
    """Return bit masks of the chunk's bytes that end a varint, and of those that do not.

    The chunk is at `start`, and both masks leave out the bytes from `end` on.
    """
    continuing = 0
    for offset in range(0, _CHUNK_BYTES, WIDE):
        # Vectors compare as signed, so this tests the top bit.
        continuing |= bits_of(load_wide(data, start + offset) < 0) << offset
    inside = ~u64(0) >> u64(max(start + _CHUNK_BYTES - end, 0))
    return ~u64(continuing) & inside, u64(continuing) & inside


@helper(boundscheck=True)
def count(data: Bytes, start: int, end: int) -> int:
    """Return the number of varints that end in a span."""
    total = 0
    while 0 <= start < end and start + _CHUNK_BYTES <= len(data):
        last_bytes, _ = _scan_chunk(data, start, end)
        total += count_ones(last_bytes)
        start += _CHUNK_BYTES
    for position in range(start, end):  # Near the buffer's end, no whole chunk can be loaded.
        total += data[position] < CONTINUES
    return total


@helper()
def _decode_words(words: Ints) -> None:
    """Replace each word with the varint that it starts with."""
    for index in range(len(words)):
        words[index] = decode_word(u64(words[index]))


@helper(boundscheck=True)
def decode_into(data: Bytes, start: int, end: int, out: Ints, index: int) -> int:
    """Write a span's varints into `out` from `index` on.

    Return the index after them, or `TOO_LONG` if one has more than ten bytes.
    """
    # Copy the word at each varint's start, and then decode those in a loop that vectorises.
    first_index = index
    chunk = start
    while (
        start >= 0
        and chunk + _MIN_CHUNK_BYTES <= end
        and chunk + _CHUNK_BYTES + _WORD_BYTES <= len(data)
    ):
        last_bytes, continuing = _scan_chunk(data, chunk, end)
        two_in_a_row = continuing & (continuing >> u64(1))
        four_in_a_row = two_in_a_row & (two_in_a_row >> u64(2))
        eight_in_a_row = four_in_a_row & (four_in_a_row >> u64(4))
        # The second test is for the varint that began in the previous chunk.
        if eight_in_a_row or chunk + trailing_zeros(last_bytes) - start >= _WORD_BYTES:
            break  # A number is longer than a word, as negative ones are.
        while last_bytes:
            out[u64(index)] = load_little_endian(data, start)
            index += 1
            start = chunk + trailing_zeros(last_bytes) + 1
            last_bytes &= last_bytes - u64(1)  # Clears the lowest bit that is set.
        chunk += _CHUNK_BYTES
    _decode_words(out[first_index:index])

    # Decode the rest byte by byte. Each partial value is stored, and the next byte overwrites it.
    value = shift = all_shifts = 0
    for byte in data[start:end]:
        value |= (int(byte) & 0x7F) << (shift & 63)
        out[u64(index)] = value
        all_shifts |= shift
        continues_mask = -int(i64(byte) >> 7)  # -1, which is all ones, or 0 after a last byte.
        index = index + 1 + continues_mask
        value &= continues_mask
        shift = (shift + 7) & continues_mask
    return TOO_LONG if all_shifts > 63 else index
