"""From a dataset's arguments to its pipeline, with the cheap checks before any file is read."""

from __future__ import annotations

import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfbridge.backends.recipe import Recipe
from tfbridge.backends.selection import resolve_backend
from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.loading.caching import checked_limit, with_cache
from tfbridge.loading.feature_trees import Reading, tree_of
from tfbridge.loading.pipeline import Pipeline
from tfbridge.loading.schema import Schema, dtype_learner, sample_schema, sample_values
from tfbridge.plan.schedule import REMAINDERS
from tfbridge.records.catalog import Catalog, Stretches
from tfbridge.records.discovery import Paths

_LARGE_SPOOL = 1 << 30


@dataclass(frozen=True)
class Described:
    """Features that come from metadata. `tree` gets a function that samples the stored values."""

    tree: Callable[[Callable[[], dict[str, list[Any]]]], Any]


def build_pipeline(
    paths: Paths | Stretches,
    features: Any,
    transform: Recipe | Callable[[Any], Any] | None,
    *,
    batch_size: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    shuffle: bool,
    seed: int = 0,
    remainder: str = "repeat",
    index_dir: str | os.PathLike[str] | None,
    num_threads: int | None,
    backend: str,
    cache: int | str | None = None,
) -> Pipeline:
    """`features` may also be a `Described`."""
    limit = checked_limit(cache)
    require_choice("shuffle", shuffle, (False, True))
    require_choice("remainder", remainder, REMAINDERS)
    seed = require_int("seed", seed)
    if batch_size is not None:
        batch_size = require_int("batch_size", batch_size, 1)
    if num_threads is not None:
        num_threads = require_int("num_threads", num_threads, 1)
    if collate_fn is not None and (batch_size is None or not callable(collate_fn)):
        raise ArgumentError(
            "collate_fn must be a function, and needs batch_size. Where the DataLoader does "
            "the batching, give collate_fn to it."
        )
    _check_transform(features, transform)
    if collate_fn is not None and isinstance(transform, Recipe) and transform._finishes_on_device:
        raise ArgumentError(
            "a collate_fn would get images that on_device has not finished yet. Drop one of "
            "them, or apply the function to each batch in the training loop."
        )
    backend = resolve_backend(backend)

    # Not until it is needed, so that a wrong spec is reported before a long scan.
    indexed = functools.cache(lambda: Catalog(paths, index_dir))
    reads: Recipe | Reading | Schema | None = None
    if isinstance(transform, Recipe):
        reads = transform
    elif features is None:
        reads = sample_schema(indexed())
    elif isinstance(features, Described):
        reads = Reading(features.tree(lambda: sample_values(indexed())))
    elif not (isinstance(features, str) and features == "raw"):
        reads = Reading(tree_of(features, dtype_learner(indexed)))
    catalog = indexed()
    if shuffle and catalog.inflated_bytes > _LARGE_SPOOL:
        warnings.warn(
            f"to shuffle compressed shards, each process decompresses them every epoch: "
            f"{catalog.inflated_bytes / 2**30:.1f} GiB in {tempfile.gettempdir()}. "
            "Decompress them once instead, as with gunzip.",
            stacklevel=3,
        )
    pipeline = Pipeline(
        catalog=catalog,
        reads=reads,
        transform=None if isinstance(transform, Recipe) else transform,
        batch_size=batch_size,
        collate_fn=collate_fn,
        shuffle=bool(shuffle),
        seed=seed,
        remainder=remainder,
        num_threads=num_threads,
        backend=backend,
    )
    pipeline.decoder()  # Loads the kernels once, here, and not in every forked worker.
    return with_cache(pipeline, limit)


def _check_transform(features: Any, transform: Any) -> None:
    if isinstance(transform, Recipe):
        if features is not None:
            raise ArgumentError(
                f"{type(transform).__name__} brings its own features: leave `features` out, and "
                "give other key names to the recipe"
            )
        return
    is_recipe_class = isinstance(transform, type) and issubclass(transform, Recipe)
    if is_recipe_class or not (transform is None or callable(transform)):
        raise ArgumentError(
            f"transform must be a function of one example or a recipe such as ImageNet(), "
            f"not {transform!r}"
        )
