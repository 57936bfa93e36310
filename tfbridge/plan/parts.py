"""Dividing a count into parts that are within one of each other."""

from __future__ import annotations


def part_sizes(count: int, parts: int) -> list[int]:
    size, longer = divmod(count, parts)
    return [size + (part < longer) for part in range(parts)]
