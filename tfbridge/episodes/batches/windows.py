"""Which steps a frame shows under each of its keys: its own, a window around it, or a goal.

A window is a set of offsets from the frame's step. A goal is a later step of the same episode,
drawn anew for each visit. Rows are those of the table, which has one for each step.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints, Mask, UInts
from tfbridge.episodes.table import Table
from tfbridge.errors import ArgumentError, require_int
from tfbridge.plan.hashing import GOAL, derive_key, hash_with_key

_MAX_DISTANCE = 1 << 40  # Beyond any episode, and far from overflowing.


class FramePositions(NamedTuple):
    """Where some frames are. Each array has an entry for each frame."""

    episodes: Ints
    rows: Ints
    goals: Ints  # The row of the goal. Without goals, that of the frame.
    firsts: Ints  # The first row of the episode.
    lasts: Ints


class WindowSpec(NamedTuple):
    """One key of a frame, `name`. It shows the table's `key` at `offsets` from the step or goal."""

    name: str
    key: str
    offsets: Ints
    is_windowed: bool = False
    is_goal: bool = False

    def rows(self, positions: FramePositions) -> tuple[Ints, Mask]:
        """Return the rows that each frame shows, as [frames, *offsets], and which were clamped."""
        centres = positions.goals if self.is_goal else positions.rows
        shape = (-1,) + (1,) * self.offsets.ndim  # To broadcast against the offsets.
        wanted = centres.reshape(shape) + self.offsets
        rows = np.maximum(wanted, positions.firsts.reshape(shape))
        rows = np.minimum(rows, positions.lasts.reshape(shape))
        return rows, rows != wanted


class Windows:
    """The arguments `windows`, `goal` and `goal_distance` of `Frames`, checked."""

    def __init__(
        self, windows: Mapping[str, object] | None, goal: object, goal_distance: object
    ) -> None:
        if not windows:
            windows = {}
        if not isinstance(windows, Mapping):
            raise ArgumentError(
                f'windows must give each key offsets, as {{"image": [-1, 0]}}, not {windows!r}'
            )
        self._offsets = {key: _checked_offsets(key, given) for key, given in windows.items()}
        self.goal = checked_keys("goal", goal)
        self._min_distance, self._max_distance = _checked_distances(goal_distance)

    def window_specs(self, keys: Collection[str], location: str) -> list[WindowSpec]:
        """Return the keys of a frame, given those of the table. Errors name `location`."""
        require_keys("windows", self._offsets, keys, location)
        require_keys("goal", self.goal, keys, location)
        no_offset = np.zeros((), np.int64)
        specs = [
            WindowSpec(key, key, self._offsets.get(key, no_offset), key in self._offsets)
            for key in keys
        ]
        specs += [WindowSpec(f"goal/{key}", key, no_offset, is_goal=True) for key in self.goal]
        return specs

    def positions(self, table: Table, frames: Ints, seeds: UInts) -> FramePositions:
        """Find these frames and draw their goals. Saved states depend on how those are drawn."""
        rows, episodes = table.rows(frames)
        firsts = table.bounds[episodes]
        lasts = table.bounds[episodes + 1] - 1
        goals = rows
        if self.goal:
            nearest = np.minimum(rows + self._min_distance, lasts)
            farthest = np.minimum(rows + self._max_distance, lasts)
            random_bits = hash_with_key(derive_key(GOAL), seeds)  # type: ignore[arg-type]
            draws = (random_bits >> np.uint64(1)).astype(np.int64)  # Never negative.
            goals = nearest + draws % (farthest - nearest + 1)
        return FramePositions(episodes, rows, goals, firsts, lasts)


def checked_keys(argument: str, given: object) -> list[str]:
    """Return an argument that is None, a key or several keys as a list without repeats."""
    if given is None:
        return []
    if isinstance(given, str):
        return [given]
    if not (isinstance(given, (list, tuple, set)) and all(isinstance(key, str) for key in given)):
        raise ArgumentError(f"{argument} must be a list of keys, not {given!r}")
    if isinstance(given, set):  # Its order would differ between processes.
        return sorted(given)
    return list(dict.fromkeys(given))


def require_keys(
    argument: str, wanted: Collection[str], keys: Collection[str], location: str
) -> None:
    """Raise unless every key that an argument names is among `keys`."""
    for key in wanted:
        if key not in keys:
            raise ArgumentError(
                f"{location}: {argument} names the key {key!r}, which no step has. The keys are "
                f"{', '.join(keys)}."
            )


def _checked_offsets(key: str, given: Any) -> Ints:
    try:
        offsets = np.array(given.tolist() if hasattr(given, "tolist") else given)
    except ValueError:  # The lists differ in length.
        offsets = None
    if offsets is None or offsets.dtype.kind != "i" or offsets.size == 0 or offsets.ndim == 0:
        raise ArgumentError(
            f"windows[{key!r}] must be a list of offsets in steps, such as [-1, 0] or range(8), or "
            f"a list of such lists of one length, not {given!r}"
        )
    return offsets.astype(np.int64).clip(-_MAX_DISTANCE, _MAX_DISTANCE)


def _checked_distances(goal_distance: object) -> tuple[int, int]:
    """Return the fewest and the most steps to a goal."""
    if not (isinstance(goal_distance, (tuple, list)) and len(goal_distance) == 2):
        raise ArgumentError(
            "goal_distance must be the fewest and the most steps to a goal, such as (1, None), "
            f"not {goal_distance!r}"
        )
    fewest, most = goal_distance
    fewest = require_int("the fewest steps in goal_distance", fewest, 0)
    if most is None:
        return min(fewest, _MAX_DISTANCE), _MAX_DISTANCE
    most = require_int("the most in goal_distance", most, fewest)
    return min(fewest, _MAX_DISTANCE), min(most, _MAX_DISTANCE)
