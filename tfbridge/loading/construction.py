"""From a dataset's arguments to its parts, with the cheap checks before any file is read."""

from __future__ import annotations

import functools
import pathlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from tfbridge.backends import compiling
from tfbridge.backends.selection import Backend, backend_named
from tfbridge.errors import ArgumentError, require_bytes, require_choice, require_int
from tfbridge.features.cache import Cache
from tfbridge.features.feature_trees import RAW, Reading, tree_of
from tfbridge.features.keeping import kept_leaves
from tfbridge.features.schema import (
    dtype_learner,
    first_records,
    sample_schema,
    warn_of_absent_keys,
)
from tfbridge.pipeline.caching import checked_limit, with_cache
from tfbridge.pipeline.decoders import AllKeysDecoder, Parsing, TreeDecoder
from tfbridge.pipeline.parts import Contents, Context, Decoder, Source
from tfbridge.pipeline.skipping import Skips
from tfbridge.pipeline.sources import RecordSource
from tfbridge.pipeline.steps import Batching, Finishing
from tfbridge.pipeline.transforms import RecipeDecoder, Transformed
from tfbridge.plan.stream import default_window
from tfbridge.recipes.reading.watch import TransformWatch
from tfbridge.recipes.recipe import Recipe
from tfbridge.records.format.indexes.store import IndexStore, user_cache
from tfbridge.records.sources.catalog import Catalog, Stretches
from tfbridge.storage.discovery import Path, Paths
from tfbridge.storage.disk_cache import DiskCache

LazyCatalog = Callable[[], Catalog]


def lazy_catalog(
    paths: Paths | Stretches | LazyCatalog,
    index_dir: Path | None = None,
    storage_options: Mapping[str, Any] | None = None,
    disk_cache: int | None = None,
    disk_cache_dir: Path | None = None,
    on_error: str = "raise",
    shuffle: bool | str = True,
    store: IndexStore | None = None,
) -> LazyCatalog:
    """A function that gives the files' catalog, and indexes them only when it is first called.

    That way a wrong argument is reported before a long scan. The arguments are a dataset's.
    """
    if callable(paths):  # A subclass needed the catalog first.
        return paths
    require_choice("shuffle", shuffle, (False, True, "stream"))
    require_choice("on_error", on_error, ("raise", "skip"))
    access = storage_options, _disk_cache(disk_cache, disk_cache_dir), on_error == "skip"
    is_sequential = shuffle == "stream" and store is None
    return functools.cache(lambda: Catalog(paths, index_dir, *access, is_sequential, store))


def build_decoding(
    catalog: LazyCatalog, features: Any, transform: Any, backend: str | Backend, cache: Any
) -> tuple[Source, Decoder, tuple[Cache, ...]]:
    """The source and the decoder for these arguments of a dataset, and their cache.

    `features` may also be a `Reading`, as TFDS's metadata gives.
    """
    limit = checked_limit(cache)
    _check_transform(features, transform)
    backend = backend if isinstance(backend, Backend) else backend_named(backend)
    decoder: Decoder
    kept = None
    if isinstance(transform, Recipe):
        passed_on = kept_leaves(transform._keep or [], dtype_learner(catalog))
        warn_of_absent_keys(catalog(), passed_on.values())
        transform = transform._for_records(lambda keys: first_records(catalog(), keys))
        reading = Reading((transform._leaves(), passed_on))
        decoder = RecipeDecoder(Parsing(reading, backend), transform)
        kept = Reading((leaves, passed_on)) if (leaves := transform._cached_leaves()) else None
    elif features is None:
        decoder = AllKeysDecoder(sample_schema(catalog()), backend)
    else:
        kept = RAW if isinstance(features, str) and features == "raw" else features
        if not isinstance(kept, Reading):
            kept = Reading(tree_of(features, dtype_learner(catalog)))
            warn_of_absent_keys(catalog(), kept.leaves)
        decoder = TreeDecoder(Parsing(kept, backend))
    records = RecordSource(catalog(), backend)
    # This loads the kernels once, here, and not in every forked worker.
    records.open(False).close()
    decoder.open(Context())
    compiling.start()
    source, decoder, caches = with_cache(records, decoder, kept, limit)
    in_python = transform._in_python() if isinstance(transform, Recipe) else transform
    if in_python is not None:
        decoder = Transformed(decoder, in_python)
    return source, decoder, caches


def checked_resources(num_threads: int | None, read_ahead: int) -> tuple[int | None, int]:
    """The two arguments as integers, or an error that names the one that is unusable."""
    threads = None if num_threads is None else require_int("num_threads", num_threads, 1)
    return threads, require_bytes("read_ahead", read_ahead)


def checked_skips(is_skipping: bool, max_skipped: float | None) -> Skips | None:
    """The count of skipped records for a dataset that skips, and otherwise None."""
    if max_skipped is not None and not is_skipping:
        raise ArgumentError('max_skipped needs on_error="skip"')
    return Skips(max_skipped) if is_skipping else None


def checked_window(shuffle: bool | str, window: int | None, size: int, data: Contents) -> int:
    """The records in a window of a streaming shuffle, or 0 for any other order.

    It warns where a global shuffle should have been a streaming one.
    """
    if shuffle == "stream":
        is_given = window is not None
        default = default_window(size, data.num_bytes)
        return require_int("shuffle_window", window, 1) if is_given else default
    if window is not None:
        raise ArgumentError('shuffle_window needs shuffle="stream"')
    if shuffle and data.slowness:
        warnings.warn(f'{data.slowness}. shuffle="stream" reads them in sequence.', stacklevel=3)
    return 0


def _disk_cache(limit: int | None, directory: Path | None) -> DiskCache | None:
    if limit is None:
        if directory is not None:
            raise ArgumentError("disk_cache_dir needs disk_cache, the bytes that it may hold")
        return None
    place = pathlib.Path(user_cache() / "downloads" if directory is None else directory)
    size = require_bytes("disk_cache", limit)
    return DiskCache(place.expanduser().absolute(), size) if size else None


def device_step(recipe: Any, batching: Batching, skips: Skips | None) -> Finishing | None:
    """The step that a `transform` leaves to the device of a `Loader`, if it leaves any."""
    if not (isinstance(recipe, Recipe) and recipe._finishes_on_device):
        return None
    if skips and getattr(recipe, "_on_device", None) == "decode":
        raise ArgumentError('on_error="skip" cannot see damage that on_device="decode" meets later')
    if batching.collate_fn is not None:
        raise ArgumentError(
            "a collate_fn would get images that on_device has not finished yet. Drop one of "
            "them, or apply the function to each batch in the training loop."
        )
    return Finishing(recipe, batching.remainder == "mask")


def watches_of(transform: Any) -> tuple[TransformWatch, ...]:
    """Return what notices later changes to a `transform`. A plain one is run as it is."""
    if not (isinstance(transform, Recipe) and transform._decodes_images):
        return ()
    return (TransformWatch(transform._live_transforms(), transform._assignable_values),)


def _check_transform(features: Any, transform: Any) -> None:
    if isinstance(transform, Recipe):
        if features is not None:
            raise ArgumentError(
                f"{type(transform).__name__} brings its own features: leave `features` out, and "
                "give other key names to the recipe. Image recipes pass on the features in keep=."
            )
        return
    is_recipe_class = isinstance(transform, type) and issubclass(transform, Recipe)
    if is_recipe_class or not (transform is None or callable(transform)):
        raise ArgumentError(
            f"transform must be a function of one example or a recipe such as ImageNet() or "
            f"Images(...), not {transform!r}"
        )
