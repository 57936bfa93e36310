"""Seeds derived by hashing. Orders and augmentations rest on these numbers: never change them."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, UInts

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_SHIFTS = np.uint64(30), np.uint64(27), np.uint64(31)

ORDER, AUGMENTATION, WINDOW, SOURCE, REPEAT, EPISODE, GOAL, CAMERA = range(1, 9)
LINE, PHASE, BUCKET, BATCH = range(9, 13)


def mix(values: UInts) -> UInts:
    """One step of SplitMix64: a bijection in which each input bit affects every output bit."""
    mixed: UInts = values + _GOLDEN_RATIO
    for shift, multiplier in zip(_SHIFTS, _MULTIPLIERS):
        mixed ^= mixed >> shift
        mixed *= multiplier
    mixed ^= mixed >> _SHIFTS[2]
    return mixed


def derive_key(*parts: int) -> np.uint64:
    """Hash integers in order. Adding them would give (seed 1, epoch 0) the key of (0, 1)."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = mix(state ^ np.uint64(part % 2**64))
    return np.uint64(state[0])


def keyed(key: np.uint64, numbers: Ints) -> UInts:
    """An independent 64-bit value for each number."""
    return mix(mix(numbers.astype(np.uint64)) ^ key)
