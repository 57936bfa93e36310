"""Choosing the columns that `Frames` reads, and making its table of steps, from its arguments."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from tfbridge.episodes.episode_function import EpisodeFunction, map_episodes
from tfbridge.episodes.index.schema import IndexColumn, index_columns
from tfbridge.episodes.result_columns import KEEP
from tfbridge.episodes.table import Episodes, StoredTable, Table
from tfbridge.episodes.value_readers import without_decoding
from tfbridge.errors import ArgumentError
from tfbridge.tfds.features import STEPS


def choose_columns(
    dataset_name: str,
    feature_tree: object,
    chosen: Sequence[str] | None,
    skip_decoding: Sequence[str] | bool,
) -> tuple[list[IndexColumn], list[IndexColumn]]:
    """Return all the columns of a dataset's index, and the chosen ones as they are to be read.

    `chosen` is the argument `features` of `Frames`. None means all.
    """
    all_columns, left_out = index_columns(dataset_name, feature_tree)
    keys = [column.key for column in all_columns] + list(left_out)
    names = list(chosen or ())
    if not isinstance(skip_decoding, bool):
        names += skip_decoding
    for name in names:
        if not any(_selects([name], key) for key in keys):
            raise ArgumentError(
                f"there is no feature {name!r}; {dataset_name} has {', '.join(keys)}"
            )
    for key, what in left_out.items():
        problem = f"feature {key!r} is {what}, so frames cannot have it"
        if chosen is None:
            warnings.warn(f"{problem}. Name the others in features=.", stacklevel=3)
        elif _selects(chosen, key):
            raise ArgumentError(f"{problem}. Leave it out of features=.")

    columns = []
    for column in all_columns:
        if chosen is not None and not _selects(chosen, column.key):
            continue
        if _selects(skip_decoding, column.key):
            column = without_decoding(column)
        columns.append(column)
    if not any(column.is_per_step for column in columns):
        raise ArgumentError(
            f"features={chosen} has nothing of the steps; {dataset_name} has {', '.join(keys)}"
        )
    return all_columns, columns


def create_table(
    episodes: Episodes,
    columns: Sequence[IndexColumn],
    function: EpisodeFunction | None,
    seed: int,
    optional_keys: Sequence[str],
) -> Table:
    """Return the steps as they are stored, or as `function` maps them. At least one is a frame."""
    subject = f"{episodes.describe(0)}, like each of the {len(episodes.lengths)} in the split,"
    if not episodes.lengths.any():
        raise ArgumentError(
            f"{subject} has no steps under the key {STEPS!r}. Choose another split, or prepare the "
            "dataset anew."
        )
    if function is None and any(column.key == f"{STEPS}/{KEEP}" for column in columns):
        function = dict  # It changes nothing, but only a mapped table honours that column.
    if function is None:
        return StoredTable(episodes, columns)
    table = map_episodes(episodes, columns, function, seed, optional_keys)
    if not table.frame_bounds[-1]:
        raise ArgumentError(
            f"{subject} has no steps left: the episode function gave None, empty columns or a key "
            f"{KEEP!r} that is False throughout. Let it keep some."
        )
    return table


def _selects(names: Sequence[str] | bool, key: str) -> bool:
    """Return whether a name is the key or a dict above it. A name may leave out "steps/".

    True selects every key, and False none.
    """
    if isinstance(names, bool):
        return names
    return any(f"{key}/".startswith((f"{name}/", f"{STEPS}/{name}/")) for name in names)
