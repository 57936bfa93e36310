"""From the arguments of `Frames` to its columns and its table."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from tfbridge.episodes.index.schema import STEPS, IndexColumn, columns_of
from tfbridge.episodes.mapped_episodes import KEEP
from tfbridge.episodes.mapped_table import EpisodeFunction, standardised
from tfbridge.episodes.table import Episodes, StoredTable, Table
from tfbridge.episodes.value_readers import undecoded
from tfbridge.errors import ArgumentError


def chosen_columns(
    name: str, features: Any, chosen: Sequence[str] | None, skipped: Sequence[str] | bool
) -> tuple[list[IndexColumn], list[IndexColumn]]:
    """All the columns of a dataset's index; and those that are chosen, as they are to be read."""
    indexed, left_out = columns_of(name, features)
    keys = [*(column.key for column in indexed), *left_out]
    for own in (*(chosen or ()), *(() if isinstance(skipped, bool) else skipped)):
        if not any(_covers([own], key) for key in keys):
            raise ArgumentError(f"there is no feature {own!r}; {name} has {', '.join(keys)}")
    for key, what in left_out.items():
        problem = f"feature {key!r} is {what}, so frames cannot have it"
        if chosen is None:
            warnings.warn(f"{problem}. Name the others in features=.", stacklevel=3)
        elif _covers(chosen, key):
            raise ArgumentError(f"{problem}. Leave it out of features=.")
    columns = [own for own in indexed if chosen is None or _covers(chosen, own.key)]
    if not any(column.is_of_steps for column in columns):
        raise ArgumentError(
            f"features={chosen} has nothing of the steps; {name} has {', '.join(keys)}"
        )
    is_skipped = (
        skipped if isinstance(skipped, bool) else _covers(skipped, c.key) for c in columns
    )
    return indexed, [undecoded(own) if skip else own for own, skip in zip(columns, is_skipped)]


def table_of(
    episodes: Episodes,
    columns: Sequence[IndexColumn],
    function: EpisodeFunction | None,
    seed: int,
    optional: Sequence[str],
) -> Table:
    """The steps, as they are stored or as `function` gives them. At least one is a frame."""
    where = f"{episodes.describe(0)}, like each of the {len(episodes.lengths)} in the split,"
    if not episodes.lengths.any():
        raise ArgumentError(
            f"{where} has no steps under the key {STEPS!r}. Choose another split, or prepare the "
            "dataset anew."
        )
    if function is None and any(column.key == f"{STEPS}/{KEEP}" for column in columns):
        function = dict
    if function is None:
        return StoredTable(episodes, columns)
    table = standardised(episodes, columns, function, seed, optional)
    if not table.frame_bounds[-1]:
        raise ArgumentError(
            f"{where} has no steps left: the episode function gave None, empty columns or a key "
            f"{KEEP!r} that is False throughout. Let it keep some."
        )
    return table


def _covers(names: Sequence[str], key: str) -> bool:
    """Whether a name is the key or lies above it. One of the steps may lack "steps/"."""
    return any(f"{key}/".startswith((f"{name}/", f"{STEPS}/{name}/")) for name in names)
