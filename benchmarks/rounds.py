"""Measuring contenders in turns, so that a drift in the machine's speed touches all alike."""

from __future__ import annotations

import multiprocessing
import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

Figures = dict[str, list[float]]


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Figures:
    """Each contender's figure in each round. The order rotates."""
    names = list(contenders)
    figures: Figures = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            figures[name].append(contenders[name]())
    return figures


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, from a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def counter(file: str, name: str) -> int:
    """One of the numbers that Linux keeps of this process, such as "VmHWM" in "status"."""
    return int(Path("/proc/self", file).read_text().partition(f"{name}:")[2].split()[0])


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def checkouts_against(other: Path) -> dict[str, Path]:
    """This checkout, and another one twice: the ratio of its two runs is the noise."""
    other = other.resolve()
    if not (other / "tfbridge").is_dir():
        raise SystemExit(f"{other} holds no tfbridge/")
    return {"this": Path(__file__).resolve().parents[1], "other": other, "again": other}


def speed_against(rates: Figures) -> str:
    """Describe the rates that were measured for `checkouts_against`."""
    speed, noise = (
        spread(list(map(operator.truediv, rates[name], rates["other"])))
        for name in ("this", "again")
    )
    return f"{speed} times the other; noise {noise}"
