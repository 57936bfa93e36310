"""Measure contenders in turns, so that a drift in the machine's speed touches all alike.

A trial is one measurement of one contender, and a round is a trial of each. Ratios are taken
within a round.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")

Figures = dict[str, list[float]]  # For each contender, a figure from each round.


def rotated(names: Sequence[K], steps: int) -> list[K]:
    first = steps % len(names)
    return [*names[first:], *names[:first]]


def interleaved(trials: Mapping[K, Callable[[], T]], rounds: int) -> dict[K, list[T]]:
    """Return each trial's result in each round. The order rotates from round to round."""
    results: dict[K, list[T]] = {name: [] for name in trials}
    for number in range(rounds):
        for name in rotated(list(trials), number):
            results[name].append(trials[name]())
    return results


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [x / y for x, y in zip(numerators, denominators)]


def best_by_round(figures: Figures, names: Sequence[str]) -> list[float]:
    """Return the highest figure that any of these contenders had, for each round."""
    return [max(in_round) for in_round in zip(*(figures[name] for name in names))]


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """Format the median and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
