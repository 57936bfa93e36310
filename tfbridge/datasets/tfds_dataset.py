"""`TFDSDataset`: a `TFRecordShards` whose files and features come from TFDS's metadata."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tfbridge.datasets.construction import RecordFiles, build_record_parts
from tfbridge.datasets.options import ErrorOptions, OrderOptions, StorageOptions
from tfbridge.datasets.sampling.dataset import with_sampling
from tfbridge.datasets.shards import TFRecordShards
from tfbridge.datasets.tfds_metadata import Described, prefer_supervised, supervised_names
from tfbridge.errors import ArgumentError
from tfbridge.features.feature_trees import LeafTree
from tfbridge.features.fields import Tree
from tfbridge.features.schema import sample_values
from tfbridge.images.codecs import png
from tfbridge.pickling import pickled_publicly
from tfbridge.pipeline.batching import Batching
from tfbridge.pipeline.recipe import DeclaredFeatures, Recipe
from tfbridge.pipeline.wrappers.cache_budget import CacheBudget
from tfbridge.storage.discovery import Path
from tfbridge.tfds import splits
from tfbridge.tfds.features import Item, enclosing_lists, items_by_key, read_features
from tfbridge.tfds.old_layout import infer_features
from tfbridge.tfds.selection import SampleReader, Selection


@pickled_publicly
class TFDSDataset(Described, TFRecordShards):
    """A dataset that TFDS prepared, read without TensorFlow or TFDS. See docs/tfds.md.

        dataset = TFDSDataset("cifar10", "~/tensorflow_datasets", "train[:90%]", batch_size=128)

    Args:
        dataset_name: "name", "name/config" or "name/config:1.*.*"; or the prepared directory.
        dataset_path: TFDS's data directory; None for its default.
        split: a split expression, such as "train[:80%]+test".
        shuffle: as for `TFRecordShards`, but on by default.
        deterministic: has no effect, as the order is always reproducible.
        seed: None means 0.
        as_supervised: yield the supervised keys, as a tuple, in place of a dict.
        cache: "auto" keeps decoded examples if all fit in a quarter of the memory.
        features: the names of the features to read, such as "steps/action"; by default all.
            Specs or "raw" read the stored keys, as `TFRecordShards` does.
        skip_decoding: features to give as they are stored, or True for all.
        options: the other keywords of `TFRecordShards`.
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
        as_supervised: bool = True,
        cache: int | str | None = "auto",
        features: Any = None,
        skip_decoding: Sequence[str] | bool = False,
        **options: Any,
    ) -> None:
        self._backend = options.get("backend", "auto")
        self._cache_budget = CacheBudget.from_argument(cache)
        storage = StorageOptions(
            options.get("index_dir"),
            options.get("storage_options"),
            options.get("disk_cache"),
            options.get("disk_cache_dir"),
        )
        skips_damage = ErrorOptions(options.get("on_error", "raise")).skips
        is_streamed = OrderOptions(shuffle).is_streamed
        info = self._find(dataset_name, dataset_path, storage.fsspec_options)
        catalog = storage.lazy_catalog(splits.resolve(info, split), skips_damage, is_streamed)
        self._features = read_features(info)
        if self._features is None:
            self._features = infer_features(info, sample_values(catalog()), png.is_16_bit)
        if shuffle and info.is_ordered:
            message = f"{info.name} says that its order matters. Pass shuffle=False to keep it."
            warnings.warn(message, stacklevel=2)

        self._skipped = skip_decoding if isinstance(skip_decoding, bool) else _names(skip_decoding)
        self._is_supervised = False
        has_recipe = isinstance(options.get("transform"), Recipe)
        if not has_recipe and (features is None or _is_names(features)):
            self._is_supervised = bool(as_supervised)
            chosen = None if features is None else _names(features)
            features = LeafTree(self._tree(chosen, as_supervised, lambda: sample_values(catalog())))
        elif self._skipped:
            raise ArgumentError("skip_decoding has no meaning beside a recipe or specs. Drop it.")
        files = RecordFiles(catalog, self._declared_features() if has_recipe else None)
        seed = 0 if seed is None else seed
        super().__init__(files, features, shuffle=shuffle, seed=seed, cache=cache, **options)  # type: ignore[arg-type]
        self._is_supervised |= self._pipeline.decoder.output.assembler.gives_pairs
        self._catalog = catalog()

    def read_single_image(self) -> TFDSDataset:
        """Return a dataset of this rank's `(image, label)` pairs. It shares this one's epoch."""
        if "packing" in self._plain_order.settings():
            raise ArgumentError("packed rows have no (image, label) pairs. Drop packed().")
        single = copy.copy(self)
        pipeline = self._pipeline
        if not self._is_supervised:
            pairs = LeafTree(self._tree(None, True, lambda: sample_values(self._catalog)))
            files = RecordFiles(lambda: self._catalog)
            parts = build_record_parts(files, pairs, None, self._backend, self._cache_budget)
            pipeline = replace(
                pipeline, source=parts.source, decoder=parts.decoder, stages=(), caches=parts.caches
            )
        if self._sampling.lengths:  # Buckets are about batches, as `map_batches` is.
            unbucketed = with_sampling(self, self._sampling._replace(lengths=None))
            single._sampling = unbucketed._sampling
            pipeline = replace(pipeline, order=unbucketed._pipeline.order)
        single._pipeline = replace(
            pipeline,
            stages=(*pipeline.sample_stages, *pipeline.device_stages),
            batching=Batching(remainder=pipeline.batching.remainder),
        )
        single._is_supervised = True
        return single

    def _tree(self, chosen: list[str] | None, as_supervised: bool, sample: SampleReader) -> Tree:
        """Return a reader for each `chosen` feature, or for all, nested as an example is."""
        selection = Selection(self._features, chosen, self._skipped, sample)
        keys = supervised_names(self._info)
        if not as_supervised:
            return selection.everything()
        if not keys:
            raise ArgumentError(
                f"{self._info.name} has no supervised keys. Pass as_supervised=False, and iterate "
                "the dataset for dicts."
            )
        if chosen is not None and set(chosen) != set(keys):
            raise ArgumentError(
                f"features={chosen} are not the supervised keys, {keys}. Pass as_supervised=False "
                "for dicts of them."
            )
        return selection.supervised(self._info.supervised_keys)

    def _declared_features(self) -> DeclaredFeatures:
        """Return what a recipe may take. Supervised keys come first, and then single values."""
        all_items = items_by_key(self._features)
        items = {key: item for key, item in all_items.items() if isinstance(item, Item)}
        lists = {"/".join(path): kinds for path, kinds in enclosing_lists(self._features).items()}

        def prefer_single(keys: Collection[str]) -> list[str]:
            preferred = prefer_supervised(self._info, keys)
            return [key for key in preferred if not lists[key]] or preferred

        image_keys = [key for key, item in items.items() if item.encoding == "image"]
        image_lists = [key for key in image_keys if len(lists[key]) == 1]
        videos = [key for key in image_lists if lists[key] == ("Video",)]
        num_classes = {key: item.num_classes for key, item in items.items() if item.is_label}
        return DeclaredFeatures(
            image_keys=prefer_single(image_keys),
            label_keys=prefer_single(num_classes),
            num_classes=num_classes,
            video_keys=prefer_supervised(self._info, videos or image_lists),
            box_formats={key: item.box_format for key, item in items.items() if item.box_format},
        )


def _is_names(features: Any) -> bool:
    """Return whether a `features=` argument names TFDS's features, and is not specs or "raw"."""
    if isinstance(features, str):
        return features != "raw"
    is_list = isinstance(features, (list, tuple, set, frozenset))
    return is_list and all(isinstance(name, str) for name in features)


def _names(names: Any) -> list[str]:
    if isinstance(names, str):
        return [names]
    if not _is_names(names):
        raise ArgumentError(f"expected a list of the names of features, not {names!r}")
    return list(names)
