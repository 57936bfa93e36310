"""Computing the mean, deviation, bounds and quantiles of a column in a table of steps."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Array, run_index
from tfbridge.episodes.table import Table
from tfbridge.errors import ArgumentError, FeatureError

STATISTIC_NAMES = "mean", "std", "min", "max", "q01", "q99"


def require_numbers(table: Table, key: str, argument: str) -> None:
    """Raise unless the table itself holds the numbers of `key`, which `argument` needs."""
    number_keys = [name for name, spec in table.keys.items() if not spec.readers]
    if key not in number_keys:
        raise ArgumentError(
            f"{argument} needs a key that holds a few numbers in each step, not {key!r}; the "
            f"frames have {', '.join(number_keys) or 'none'}"
        )


def compute_statistics(table: Table, key: str) -> dict[str, Array]:
    """Return each statistic of each dimension, over all steps. It copies one at a time."""
    require_numbers(table, key, "statistics")
    table.load(np.arange(len(table.bounds) - 1))
    column = table.column(key)
    value_shape = column.shape[1:]
    results = np.empty((len(STATISTIC_NAMES), *value_shape))
    for dimension in np.ndindex(value_shape):
        index = (slice(None), *dimension)
        values = column[index].astype(np.float64)
        _require_finite(table, key, values)
        # These come first, as finding the quantiles reorders the values.
        summary = [values.mean(), values.std(), values.min(), values.max()]
        quantiles = np.quantile(values, [0.01, 0.99], overwrite_input=True)
        results[index] = [*summary, *quantiles]
    return {name: results[number, ...] for number, name in enumerate(STATISTIC_NAMES)}


def _require_finite(table: Table, key: str, values: Array) -> None:
    is_finite = np.isfinite(values)
    if is_finite.all():
        return
    row = int(is_finite.argmin())
    episode = int(run_index(table.bounds, row))
    raise FeatureError(
        f"episode {episode}, step {row - table.bounds[episode]}: key {key!r}: expected "
        f"finite numbers, found {values[row]}. Mend or drop it in the episode function."
    )
