"""`TFDSDataset`: a `TFRecordShards` whose files and features come from TFDS's metadata."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tfbridge.errors import ArgumentError
from tfbridge.features.feature_trees import Reading
from tfbridge.features.schema import sample_values
from tfbridge.loading.construction import build_decoding, lazy_catalog
from tfbridge.loading.dataset import TFRecordShards
from tfbridge.loading.tfds_metadata import (
    DatasetInfo,  # noqa: F401  # Stored pickles name it here.
    Described,
    preferred,
    supervised_names,
)
from tfbridge.loading.viewing.dataset import with_view
from tfbridge.pipeline.caching import checked_limit
from tfbridge.pipeline.steps import Batching
from tfbridge.recipes.labelled import ImageRecipe
from tfbridge.recipes.recipe import Recipe
from tfbridge.storage.discovery import Path
from tfbridge.tfds import splits
from tfbridge.tfds.features import Item, items_of, read_features
from tfbridge.tfds.old_layout import infer_features
from tfbridge.tfds.selection import Sampler, Selection

_ACCESS_OPTIONS = "index_dir", "storage_options", "disk_cache", "disk_cache_dir", "on_error"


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
        self._decoding = options.get("backend", "auto"), checked_limit(cache)
        info = self._find(dataset_name, dataset_path, options.get("storage_options"))
        access = {name: options[name] for name in _ACCESS_OPTIONS if name in options}
        catalog = lazy_catalog(splits.resolve(info, split), shuffle=shuffle, **access)
        self._features = read_features(info)
        if self._features is None:
            self._features = infer_features(info, sample_values(catalog()))
        if shuffle and info.is_ordered:
            message = f"{info.name} says that its order matters. Pass shuffle=False to keep it."
            warnings.warn(message, stacklevel=2)

        self._skipped = skip_decoding if isinstance(skip_decoding, bool) else _names(skip_decoding)
        transform = options.get("transform")
        self._is_supervised = False
        if isinstance(transform, ImageRecipe):
            options["transform"], self._is_supervised = (
                self._adapted(transform),
                transform._gives_pairs,
            )
        if not isinstance(transform, Recipe) and (features is None or _is_names(features)):
            self._is_supervised = bool(as_supervised)
            chosen = None if features is None else _names(features)
            features = Reading(self._tree(chosen, as_supervised, lambda: sample_values(catalog())))
        elif self._skipped:
            raise ArgumentError("skip_decoding has no meaning beside a recipe or specs. Drop it.")
        seed = 0 if seed is None else seed
        super().__init__(catalog, features, shuffle=shuffle, seed=seed, cache=cache, **options)  # type: ignore[arg-type]
        self._catalog = catalog()

    def read_single_image(self) -> TFDSDataset:
        """This rank's `(image, label)` pairs, one at a time. The epoch is this dataset's."""
        single, pipeline = copy.copy(self), self._pipeline
        if not self._is_supervised:
            pairs = Reading(self._tree(None, True, lambda: sample_values(self._catalog)))
            parts = build_decoding(lambda: self._catalog, pairs, None, *self._decoding)
            pipeline = replace(pipeline, source=parts[0], decoder=parts[1], caches=parts[2])
        batching = Batching(remainder=pipeline.batching.remainder)
        if self._view.lengths:  # Like the maps, they are about batches.
            unbucketed = with_view(self, self._view._replace(lengths=None))
            single._view = unbucketed._view
            pipeline = replace(pipeline, order=unbucketed._pipeline.order)
        single._pipeline = replace(pipeline, batching=batching, maps=())
        single._is_supervised = True
        return single

    def _tree(self, chosen: list[str] | None, as_supervised: bool, sample: Sampler) -> Any:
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

    def _adapted(self, recipe: ImageRecipe) -> ImageRecipe:
        items = {"/".join(p): own for p, own in items_of(self._features) if isinstance(own, Item)}
        images = preferred(self._info, [k for k, item in items.items() if item.encoding == "image"])
        counts = {key: item.num_classes for key, item in items.items() if item.is_label}
        return recipe._for_tfds(images, preferred(self._info, counts), counts)


def _is_names(features: Any) -> bool:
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
