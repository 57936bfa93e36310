"""Philox 4x32-10, TensorFlow's generator, which turns a counter and a key into four random words.

The same source runs as plain Python and under Numba. Each word has 32 bits, held in 64.
"""

from __future__ import annotations

from numpy import uint64 as u64

LOW_MASK = u64(0xFFFFFFFF)  # The mask of a number's low word.
WORD_BITS = u64(32)  # The shift that gives its high word.

_ROUNDS = 10
_MULTIPLIER_0 = u64(0xD2511F53)
_MULTIPLIER_2 = u64(0xCD9E8D57)
_KEY_STEP_0 = u64(0x9E3779B9)
_KEY_STEP_1 = u64(0xBB67AE85)


def random_words(
    counter0: u64, counter1: u64, counter2: u64, counter3: u64, key0: u64, key1: u64
) -> tuple[u64, u64, u64, u64]:
    """Return the four random words for a counter of four words and a key of two."""
    for _ in range(_ROUNDS):
        product0 = _MULTIPLIER_0 * counter0
        product2 = _MULTIPLIER_2 * counter2
        counter0 = (product2 >> WORD_BITS) ^ counter1 ^ key0
        counter1 = product2 & LOW_MASK
        counter2 = (product0 >> WORD_BITS) ^ counter3 ^ key1
        counter3 = product0 & LOW_MASK
        key0 = (key0 + _KEY_STEP_0) & LOW_MASK
        key1 = (key1 + _KEY_STEP_1) & LOW_MASK
    return counter0, counter1, counter2, counter3
