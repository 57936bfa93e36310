"""The statistics of a table's columns."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Array, run_index
from tfbridge.episodes.table import Table
from tfbridge.errors import ArgumentError, FeatureError

NAMES = "mean", "std", "min", "max", "q01", "q99"


def require_numbers(table: Table, key: str, argument: str) -> None:
    """Raise unless the table itself holds the numbers of `key`."""
    if key not in (known := [name for name, own in table.keys.items() if not own.readings]):
        raise ArgumentError(
            f"{argument} needs a key that holds a few numbers in each step, not {key!r}; the "
            f"frames have {', '.join(known) or 'none'}"
        )


def statistics_of(table: Table, key: str) -> dict[str, Array]:
    """Each of `NAMES` for each dimension, over all steps. It holds one dimension at a time."""
    require_numbers(table, key, "statistics")
    table.load(np.arange(len(table.bounds) - 1))
    column = table.column(key)
    found = np.empty((len(NAMES), *column.shape[1:]))
    for dimension in np.ndindex(column.shape[1:]):
        values = column[(slice(None), *dimension)].astype(np.float64)
        if not (is_finite := np.isfinite(values)).all():
            episode = int(run_index(table.bounds, row := int(is_finite.argmin())))
            raise FeatureError(
                f"episode {episode}, step {row - table.bounds[episode]}: key {key!r}: expected "
                f"finite numbers, found {values[row]}. Mend or drop it in the episode function."
            )
        moments = values.mean(), values.std(), values.min(), values.max()
        quantiles = np.quantile(values, [0.01, 0.99], overwrite_input=True)
        found[(slice(None), *dimension)] = *moments, *quantiles
    return {name: found[number, ...] for number, name in enumerate(NAMES)}
