"""Dividing a count into parts that are within one of each other."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints


def part_bounds(count: int, parts: int) -> Ints:
    """Where each part starts, and where the last ends. The longer parts come first."""
    numbers = np.arange(parts + 1)
    return numbers * (count // parts) + np.minimum(numbers, count % parts)


def part_sizes(count: int, parts: int) -> list[int]:
    return list(map(int, np.diff(part_bounds(count, parts))))
