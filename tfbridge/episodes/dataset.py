"""`Frames`, the dataset whose samples are single steps of RLDS episodes.

A frame is a step that is sampled, together with whatever it shows of the steps around it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, run_index
from tfbridge.backends.selection import backend_named
from tfbridge.datasets.construction import load_kernels, transform_stages
from tfbridge.datasets.options import ErrorOptions, OrderOptions, StorageOptions
from tfbridge.datasets.sampling.dataset import SelectableDataset
from tfbridge.datasets.shards import TFRecordShards
from tfbridge.datasets.tfds_metadata import Described
from tfbridge.distributed.topology import Placement
from tfbridge.episodes.batches.caching import create_image_caches
from tfbridge.episodes.batches.decoder import FrameDecoder
from tfbridge.episodes.batches.image_options import ImageArguments, ImageOptions, PythonSteps
from tfbridge.episodes.batches.source import FrameSource
from tfbridge.episodes.batches.windows import Windows, checked_keys, require_keys
from tfbridge.episodes.frame_columns import FrameColumns
from tfbridge.episodes.index.codec import FrameIndexes
from tfbridge.episodes.normalizing import Normalizer, with_statistics
from tfbridge.episodes.opening import choose_columns, create_table
from tfbridge.episodes.statistics import compute_statistics, require_numbers
from tfbridge.episodes.table import Episodes, Table
from tfbridge.errors import ArgumentError, require_choice
from tfbridge.host.prefetch import READ_AHEAD
from tfbridge.images.augment.reading.transform import snapshot_transforms
from tfbridge.pickling import pickled_publicly
from tfbridge.pipeline.batching import Batching
from tfbridge.pipeline.definition import Pipeline, Resources
from tfbridge.pipeline.recipe import Recipe
from tfbridge.pipeline.stages import Stage
from tfbridge.pipeline.watch import ChangeWatch
from tfbridge.pipeline.wrappers.cache_budget import CacheBudget
from tfbridge.plan.orders import Order, Recorded, single_order
from tfbridge.sidecars.store import sidecar_directories
from tfbridge.storage.discovery import Path
from tfbridge.tfds import splits
from tfbridge.tfds.features import read_features

# Compressed shards are spooled to disk, so their window costs no memory.
_EPISODES_PER_SPOOLED_WINDOW = 64


@pickled_publicly
@TFRecordShards.register  # So that it is accepted wherever that class is.
class Frames(Described, SelectableDataset):
    """The steps of an RLDS dataset's episodes, shuffled as single frames. See docs/robots.md.

        frames = Frames("bridge_dataset", data_dir, "train", episode=standardise, resize=224,
                        windows={"image": [-1, 0], "action": range(8)}, batch_size=256)

    A frame is a flat dict, which also has "episode_index" and "frame_index".

    Args:
        dataset_name, dataset_path, split: as for `TFDSDataset`.
        episode: a function from an episode, as nested dicts of columns, to the columns of its
            frames, or to None. It runs once for each, here. A bool column "keep" chooses the
            frames that are sampled.
        windows: for each key, the offsets of the steps that a frame shows. They are clamped to
            the episode, and KEY_is_pad is true where they were.
        goal: keys that are also given, as "goal/KEY", at a later step that is drawn anew for each
            visit. "goal_index" is that step.
        goal_distance: the fewest and the most steps to the goal; None for the episode's end.
        resize: a side, a height and a width, or a dict of those by key.
        augment: what `Images` takes, or a dict of those. A key's window and goal share the draws.
        optional_images: keys of cameras that may be missing. They are black and KEY_is_pad then.
        normalize: for each key, a `Normalizer` or the name of its method. A held-out split needs
            one that has the training data's statistics.
        transform: a function of one frame, which is seeded for each.
        features: the names of the stored features to read, such as "steps/action"; by default all.
        skip_decoding: features to give as their stored bytes, or True for all.
        cache: bytes of memory for decoded and resized images; or "auto", if they all fit in a
            quarter of the memory.
        shuffle, deterministic, seed: as for `TFDSDataset`.
        as_supervised: must be False, as a frame is a dict.
        batch_size, collate_fn, remainder, rank, world_size, group, index_dir, num_threads, backend,
        on_error, max_skipped, shuffle_window, storage_options, disk_cache, disk_cache_dir,
        read_ahead: as for `TFRecordShards`, with frames for records.
    """

    def __init__(
        self,
        dataset_name: Path | None,
        dataset_path: Path | None = None,
        split: str = "train",
        shuffle: bool | str = True,
        deterministic: bool = False,
        seed: int | None = None,
        *,
        episode: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None = None,
        windows: Mapping[str, Any] | None = None,
        goal: Sequence[str] | None = None,
        goal_distance: tuple[int, int | None] = (1, None),
        resize: Any = None,
        augment: Any = None,
        optional_images: Sequence[str] | None = None,
        normalize: Mapping[str, Normalizer | str] | None = None,
        transform: Callable[[Any], Any] | None = None,
        features: Sequence[str] | None = None,
        skip_decoding: Sequence[str] | bool = False,
        as_supervised: bool = False,
        batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        remainder: str = "repeat",
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        index_dir: Path | None = None,
        cache: int | str | None = None,
        num_threads: int | None = None,
        backend: str = "auto",
        on_error: str = "raise",
        max_skipped: float | None = None,
        shuffle_window: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        disk_cache: int | None = None,
        disk_cache_dir: Path | None = None,
        read_ahead: int = READ_AHEAD,
    ) -> None:
        # What is quick to check comes before the scan.
        placement = Placement(rank, world_size, group)
        ordering = OrderOptions(shuffle, seed or 0, shuffle_window)
        batching = Batching(batch_size, collate_fn, remainder)
        resources = Resources(num_threads, read_ahead)
        errors = ErrorOptions(on_error, max_skipped)
        storage = StorageOptions(index_dir, storage_options, disk_cache, disk_cache_dir)
        cache_budget = CacheBudget.from_argument(cache)
        skip_log = errors.create_skip_log()
        frame_windows = Windows(windows, goal, goal_distance)
        images = ImageArguments(resize, augment, optional_images)
        normalizers = _checked_normalizers(normalize)
        _check_functions(episode, transform)
        require_choice("as_supervised", as_supervised, (False,))
        kernels = backend_named(backend)

        # Find the dataset, and make a table with a row for each step.
        info = self._find(dataset_name, dataset_path, storage_options)
        shard_slices = splits.resolve(info, split)
        if not splits.is_for_training(info, split):
            _require_statistics(normalizers, split)
        self._features = read_features(info)
        if features is not None:
            features = checked_keys("features", features)
        if not isinstance(skip_decoding, bool):
            skip_decoding = checked_keys("skip_decoding", skip_decoding)
        all_columns, columns = choose_columns(info.name, self._features, features, skip_decoding)
        directories = sidecar_directories(index_dir, storage_options)
        indexes = FrameIndexes(all_columns, kernels, directories, errors.skips)
        catalog = storage.open_catalog(shard_slices, errors.skips, index=indexes)
        episodes = Episodes(catalog, indexes)
        if skip_log:
            skip_log.leave_out("episode", episodes.damaged, catalog.num_records, episodes.describe)
        table = create_table(episodes, columns, episode, ordering.seed, images.optional_keys)
        self._table = table

        # Check the arguments that name its keys.
        first_step = f"{episodes.describe(int(run_index(table.bounds, 0)))}, step 0"
        image_options = images.options_by_key(table.keys, first_step)
        specs = frame_windows.window_specs(image_options, first_step)
        require_keys("normalize", normalizers, image_options, first_step)
        self._statistics: dict[str, dict[str, Array]] = {}
        self._normalizers = {
            key: self._fit_normalizer(key, normalizer, image_options[key])
            for key, normalizer in normalizers.items()
        }

        # Assemble the same parts as any dataset has.
        identity = catalog.identity, kernels.name
        caches = create_image_caches(table, image_options, cache_budget, identity)
        source = FrameSource(episodes, table, frame_windows, specs, caches)
        decoder = FrameDecoder(
            table, frame_windows, specs, image_options, self._normalizers, caches, kernels
        )
        load_kernels(source, decoder)
        pipeline = Pipeline(
            order=_frame_order(source, ordering),
            source=source,
            decoder=decoder,
            stages=(*_augment_stages(image_options), *transform_stages(transform)),
            batching=batching,
            resources=resources,
            skip_log=skip_log,
            caches=tuple(caches.values()),
            watches=(ChangeWatch(functools.partial(snapshot_transforms, images.transforms)),),
        )
        super().__init__(placement, pipeline, FrameColumns(episodes, table, all_columns))

    @property
    def num_episodes(self) -> int:
        """The number of episodes that have steps, once `episode` has dropped any."""
        return int(np.count_nonzero(np.diff(self._table.bounds)))

    def statistics(self, key: str) -> dict[str, Array]:
        """Return the "mean", "std", "min", "max", "q01" and "q99" of `key`, for each dimension.

        They are over every step that `episode` gives, before "keep" and before normalising.
        """
        if key not in self._statistics:
            self._statistics[key] = compute_statistics(self._table, key)
        return {name: array.copy() for name, array in self._statistics[key].items()}

    def normalizer(self, key: str) -> Normalizer:
        """Return the `Normalizer` of `key`, with its statistics, for inference or another split."""
        if key not in self._normalizers:
            raise ArgumentError(
                f"{key!r} is not normalised; normalize= has {list(self._normalizers)}"
            )
        return self._normalizers[key]

    def _fit_normalizer(
        self, key: str, normalizer: Normalizer, options: ImageOptions
    ) -> Normalizer:
        """Give a normalizer this dataset's statistics if it has none, and check that it suits."""
        require_numbers(self._table, key, "normalize")
        if options.size or options.views:
            raise ArgumentError(
                f"normalize cannot take the key {key!r}, which is resized or augmented"
            )
        try:
            if normalizer.statistics is None:
                normalizer = with_statistics(normalizer, self.statistics(key))
            shape: Any = options.spec.shape  # All its sizes are known, as the table holds it.
            normalizer(np.zeros((0, *shape)))
        except ArgumentError as error:
            raise ArgumentError(f"normalize[{key!r}], for {options.spec}: {error}") from None
        return normalizer


def table_and_normalizers(frames: Frames) -> tuple[Table, dict[str, Normalizer]]:
    """Return a dataset's table of steps and its normalizers, for other modules of the package."""
    return frames._table, frames._normalizers


def _frame_order(source: FrameSource, ordering: OrderOptions) -> Order:
    """Return the order of the frames. Saved states record which steps were frames."""
    num_frames = source.num_frames
    window = ordering.window_for(num_frames, source.info)
    if window and ordering.window is None and source.episodes.catalog.inflated_bytes:
        num_episodes = int(np.count_nonzero(np.diff(source.table.frame_bounds)))
        window = max(window, _EPISODES_PER_SPOOLED_WINDOW * num_frames // num_episodes)
    bounds = source.info.shard_bounds
    order = single_order(num_frames, ordering.seed, ordering.shuffle, window, bounds)
    return Recorded(order, {"frame_counts": source.counts_digest})


def _augment_stages(image_options: Mapping[str, ImageOptions]) -> tuple[Stage, ...]:
    """Return the stage for the steps of `augment` that have no kernel, if there are any."""
    unfinished = {
        key: options for key, options in image_options.items() if options.has_python_steps
    }
    if not unfinished:
        return ()
    return (Stage("augment", PythonSteps(unfinished), per_sample=True),)


def _checked_normalizers(normalize: object) -> dict[str, Normalizer]:
    if normalize is None:
        return {}
    if not isinstance(normalize, Mapping) or not all(
        isinstance(value, (str, Normalizer)) for value in normalize.values()
    ):
        raise ArgumentError(
            'normalize must give each key a Normalizer or a method, as {"action": "quantiles"}, '
            f"not {normalize!r}"
        )
    return {
        key: Normalizer(value) if isinstance(value, str) else value
        for key, value in normalize.items()
    }


def _require_statistics(normalizers: Mapping[str, Normalizer], split: str) -> None:
    """Raise if a held-out split would be scaled by its own statistics."""
    for key, normalizer in normalizers.items():
        if normalizer.statistics is None:
            raise ArgumentError(
                f"normalize[{key!r}] has no statistics, and those of the held-out split {split!r} "
                "would scale it differently from the training data. Pass the training split's: "
                f"normalize={{{key!r}: training_frames.normalizer({key!r})}}. To train on this "
                f"split, pass Normalizer(method, Frames(...).statistics({key!r})), from a Frames "
                "without normalize."
            )


def _check_functions(episode: object, transform: object) -> None:
    if not (episode is None or callable(episode)):
        raise ArgumentError(f"episode must be a function of one episode, not {episode!r}")
    if isinstance(transform, Recipe) or not (transform is None or callable(transform)):
        raise ArgumentError(
            f"transform must be a function of one frame, not {transform!r}. A transform of images "
            "goes in augment=, as it would in Images()."
        )
