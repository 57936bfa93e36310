"""Philox 4x32-10, a generator that turns a counter and a key into four random words.

The same source runs as plain Python and under Numba. Each word has 32 bits, held in 64.
"""

from __future__ import annotations

from numpy import uint64 as u64

LOW, HALF = u64(0xFFFFFFFF), u64(32)
_MULTIPLIER_0, _MULTIPLIER_2 = u64(0xD2511F53), u64(0xCD9E8D57)
_KEY_STEP_0, _KEY_STEP_1 = u64(0x9E3779B9), u64(0xBB67AE85)


def words(c0: u64, c1: u64, c2: u64, c3: u64, k0: u64, k1: u64) -> tuple[u64, u64, u64, u64]:
    for _ in range(10):
        p, q = _MULTIPLIER_0 * c0, _MULTIPLIER_2 * c2
        c0, c1, c2, c3 = (q >> HALF) ^ c1 ^ k0, q & LOW, (p >> HALF) ^ c3 ^ k1, p & LOW
        k0, k1 = (k0 + _KEY_STEP_0) & LOW, (k1 + _KEY_STEP_1) & LOW
    return c0, c1, c2, c3
