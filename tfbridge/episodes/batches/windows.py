"""Which steps a frame shows under each of its keys: its own, a window, or a goal."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints, Mask, UInts
from tfbridge.episodes.table import Table
from tfbridge.errors import ArgumentError, require_int
from tfbridge.plan.hashing import GOAL, derive_key, keyed

_FARTHEST = 1 << 40  # Beyond any episode, and far from overflowing.


class FramePositions(NamedTuple):
    """Each frame's episode, and the rows of its step, of its goal and of its episode's ends."""

    episodes: Ints
    rows: Ints
    goals: Ints
    firsts: Ints
    lasts: Ints


class WindowSpec(NamedTuple):
    """One key of a frame, which shows the table's `key` at `offsets` from its step or its goal."""

    name: str
    key: str
    offsets: Ints
    is_windowed: bool = False
    is_goal: bool = False

    def rows(self, steps: FramePositions) -> tuple[Ints, Mask]:
        """The rows that each frame shows, in the offsets' shape, and which of them were clamped."""
        own = (steps.goals if self.is_goal else steps.rows), steps.firsts, steps.lasts
        centre, first, last = (column.reshape(-1, *[1] * self.offsets.ndim) for column in own)
        wanted = centre + self.offsets
        rows = np.minimum(np.maximum(wanted, first), last)
        return rows, rows != wanted


class Windows:
    """A dataset's `windows`, `goal` and `goal_distance`, checked."""

    def __init__(self, windows: Any, goal: Any, goal_distance: Any) -> None:
        if not isinstance(windows or {}, Mapping):
            raise ArgumentError(
                f'windows must give each key offsets, as {{"image": [-1, 0]}}, not {windows!r}'
            )
        self._offsets = {key: _checked_offsets(key, own) for key, own in (windows or {}).items()}
        self.goal = names("goal", goal)
        if not (isinstance(goal_distance, (tuple, list)) and len(goal_distance) == 2):
            raise ArgumentError(
                "goal_distance must be the fewest and the most steps to a goal, such as (1, None), "
                f"not {goal_distance!r}"
            )
        least, most = goal_distance
        least = require_int("the fewest steps in goal_distance", least, 0)
        most = _FARTHEST if most is None else require_int("the most in goal_distance", most, least)
        self._distance = min(least, _FARTHEST), min(most, _FARTHEST)

    def shown(self, keys: Collection[str], where: str) -> list[WindowSpec]:
        """The keys of a frame that come from a table with these. `where` is its first episode."""
        require_keys("windows", self._offsets, keys, where)
        require_keys("goal", self.goal, keys, where)
        here = np.zeros((), np.int64)
        own = [
            WindowSpec(key, key, self._offsets.get(key, here), key in self._offsets) for key in keys
        ]
        return own + [WindowSpec(f"goal/{key}", key, here, is_goal=True) for key in self.goal]

    def positions(self, table: Table, frames: Ints, seeds: UInts) -> FramePositions:
        """Where these frames are. Saved states refer to the goals: never change their draw."""
        rows, episodes = table.rows(frames)
        firsts, lasts, goals = table.bounds[episodes], table.bounds[episodes + 1] - 1, rows
        if self.goal:
            nearest, farthest = (np.minimum(rows + own, lasts) for own in self._distance)
            draws = (keyed(derive_key(GOAL), seeds) >> np.uint64(1)).astype(np.int64)  # type: ignore[arg-type]
            goals = nearest + draws % (farthest - nearest + 1)
        return FramePositions(episodes, rows, goals, firsts, lasts)


def names(argument: str, given: Any) -> list[str]:
    """An argument that is None, a key or several, as a list."""
    listed = [given] if isinstance(given, str) else [] if given is None else given
    if not (isinstance(listed, (list, tuple, set)) and all(isinstance(k, str) for k in listed)):
        raise ArgumentError(f"{argument} must be a list of keys, not {given!r}")
    return sorted(listed) if isinstance(listed, set) else list(dict.fromkeys(listed))


def require_keys(argument: str, wanted: Collection[str], keys: Collection[str], where: str) -> None:
    for key in wanted:
        if key not in keys:
            raise ArgumentError(
                f"{where}: {argument} names the key {key!r}, which no step has. The keys are "
                f"{', '.join(keys)}."
            )


def _checked_offsets(key: str, given: Any) -> Ints:
    try:
        offsets = np.array(given.tolist() if hasattr(given, "tolist") else given)
    except ValueError:
        offsets = np.empty(0)
    if offsets.dtype.kind != "i" or not (offsets.size and offsets.ndim):
        raise ArgumentError(
            f"windows[{key!r}] must be a list of offsets in steps, such as [-1, 0] or range(8), or "
            f"a list of such lists of one length, not {given!r}"
        )
    return offsets.astype(np.int64).clip(-_FARTHEST, _FARTHEST)
