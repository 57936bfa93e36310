"""Deriving random keys and seeds by hashing integers.

Orders and augmentations rest on these numbers: never change them.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, UInts

# The constants of SplitMix64.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)
_FINAL_SHIFT = np.uint64(31)

# Each use of randomness passes its own tag to `derive_key`, so that no two share a key.
ORDER = 1
AUGMENTATION = 2
WINDOW = 3
SOURCE = 4
REPEAT = 5
EPISODE = 6
GOAL = 7
CAMERA = 8
LINE = 9
PHASE = 10
MAPPING = 11
BUCKET = 11
BATCH = 12


def mix(values: UInts) -> UInts:
    """Apply one step of SplitMix64: a bijection in which each input bit affects every other."""
    mixed: UInts = values + _GOLDEN_RATIO
    for shift, multiplier in _ROUNDS:
        mixed ^= mixed >> shift
        mixed *= multiplier
    mixed ^= mixed >> _FINAL_SHIFT
    return mixed


def derive_key(*parts: int) -> np.uint64:
    """Hash integers in order. Adding them would give (seed 1, epoch 0) the key of (0, 1)."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = mix(state ^ np.uint64(part % 2**64))
    return np.uint64(state[0])


def hash_with_key(key: np.uint64, numbers: Ints) -> UInts:
    """Hash each number with the key, which gives it an independent 64-bit value."""
    return mix(mix(numbers.astype(np.uint64)) ^ key)
