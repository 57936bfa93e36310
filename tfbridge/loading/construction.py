"""From a dataset's arguments to its pipeline, with the cheap checks before any file is read."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfbridge.backends.selection import resolve_backend
from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.features.feature_trees import Reading, tree_of
from tfbridge.features.schema import Schema, dtype_learner, sample_schema, sample_values
from tfbridge.pipeline.caching import checked_bytes, checked_limit, with_cache
from tfbridge.pipeline.pipeline import Pipeline
from tfbridge.pipeline.skipping import Skips
from tfbridge.plan.schedule import REMAINDERS
from tfbridge.plan.stream import default_window
from tfbridge.recipes.recipe import Recipe
from tfbridge.records.format.index_store import user_cache
from tfbridge.records.sources.catalog import Access, Catalog, Stretches
from tfbridge.records.sources.slow_storage import warn_if_slow
from tfbridge.storage.discovery import Paths
from tfbridge.storage.disk_cache import DiskCache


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
    shuffle: bool | str,
    shuffle_window: int | None = None,
    seed: int = 0,
    remainder: str = "repeat",
    index_dir: str | os.PathLike[str] | None,
    num_threads: int | None,
    backend: str,
    cache: int | str | None = None,
    on_error: str = "raise",
    max_skipped: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
    disk_cache: int | None = None,
    disk_cache_dir: str | os.PathLike[str] | None = None,
) -> Pipeline:
    """`features` may also be a `Described`."""
    limit = checked_limit(cache)
    require_choice("shuffle", shuffle, (False, True, "stream"))
    require_choice("on_error", on_error, ("raise", "skip"))
    batching = checked_batching(batch_size, collate_fn, seed, remainder, num_threads)
    skips = Skips(max_skipped) if on_error == "skip" else None
    if max_skipped is not None and skips is None:
        raise ArgumentError('max_skipped needs on_error="skip"')
    if skips and getattr(transform, "_on_device", None) == "decode":
        raise ArgumentError('on_error="skip" cannot see damage that on_device="decode" meets later')
    downloads = _disk_cache(disk_cache, disk_cache_dir)
    access = Access(storage_options, downloads, skips is not None, shuffle == "stream")
    _check_transform(features, transform)
    if collate_fn is not None and isinstance(transform, Recipe) and transform._finishes_on_device:
        raise ArgumentError(
            "a collate_fn would get images that on_device has not finished yet. Drop one of "
            "them, or apply the function to each batch in the training loop."
        )
    backend = resolve_backend(backend)

    # Not until it is needed, so that a wrong spec is reported before a long scan.
    indexed = functools.cache(lambda: Catalog(paths, index_dir, access))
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
    if shuffle and shuffle != "stream":
        warn_if_slow(catalog)
    pipeline = Pipeline(
        catalog=catalog,
        reads=reads,
        transform=None if isinstance(transform, Recipe) else transform,
        shuffle=shuffle if isinstance(shuffle, str) else bool(shuffle),
        window=checked_window(shuffle, shuffle_window, catalog),
        backend=backend,
        skips=skips,
        **batching,
    )
    pipeline.decoder()  # Loads the kernels once, here, and not in every forked worker.
    return with_cache(pipeline, limit)


def checked_batching(
    batch_size: int | None, collate_fn: Any, seed: int, remainder: str, num_threads: int | None
) -> dict[str, Any]:
    require_choice("remainder", remainder, REMAINDERS)
    if collate_fn is not None and (batch_size is None or not callable(collate_fn)):
        raise ArgumentError(
            "collate_fn must be a function, and needs batch_size. Where the DataLoader does "
            "the batching, give collate_fn to it."
        )
    return {
        "batch_size": None if batch_size is None else require_int("batch_size", batch_size, 1),
        "collate_fn": collate_fn,
        "seed": require_int("seed", seed),
        "remainder": remainder,
        "num_threads": None if num_threads is None else require_int("num_threads", num_threads, 1),
    }


def checked_window(shuffle: bool | str, window: int | None, catalog: Any) -> int | None:
    if window is None:
        return (
            default_window(catalog.num_records, catalog.num_bytes) if shuffle == "stream" else None
        )
    if shuffle != "stream":
        raise ArgumentError('shuffle_window needs shuffle="stream"')
    return require_int("shuffle_window", window, 1)


def _disk_cache(limit: int | None, directory: str | os.PathLike[str] | None) -> DiskCache | None:
    if limit is None:
        if directory is not None:
            raise ArgumentError("disk_cache_dir needs disk_cache, the bytes that it may hold")
        return None
    place = user_cache() / "downloads" if directory is None else Path(directory).expanduser()
    size = checked_bytes("disk_cache", limit)
    return DiskCache(place.absolute(), size) if size else None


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
