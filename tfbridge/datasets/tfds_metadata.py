"""The metadata of a dataset that TFDS prepared, as `TFDSDataset` and `Frames` offer it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tfbridge.errors import ArgumentError
from tfbridge.pickling import pickled_publicly
from tfbridge.storage.discovery import Path
from tfbridge.tfds import labels
from tfbridge.tfds.features import Item, items_of
from tfbridge.tfds.info import Info, read_info
from tfbridge.tfds.location import Missing, locate
from tfbridge.tfds.preparing import prepare


@pickled_publicly
class DatasetInfo(NamedTuple):
    """What TFDS's metadata says about a dataset. `splits` has the number of examples in each."""

    name: str
    config: str | None
    version: str
    directory: str
    splits: dict[str, int]
    features: list[str]
    supervised_keys: Any


class Described:
    """The base of the datasets that find TFDS's metadata, and answer questions from it."""

    _info: Info
    _features: Any  # The tree that `read_features` gives. A subclass sets it.

    @property
    def info(self) -> DatasetInfo:
        """The `name`, `config`, `version`, `directory`, `splits`, `features`, `supervised_keys`."""
        info = self._info
        return DatasetInfo(
            name=info.name,
            config=info.config,
            version=info.version,
            directory=str(info.directory),
            splits={name: sum(split.lengths) for name, split in info.splits.items()},
            features=["/".join(path) for path, _ in items_of(self._features)],
            supervised_keys=info.supervised_keys,
        )

    def label_names(self, feature: str | None = None) -> list[str]:
        """Return the class names of the label `feature`, by default the supervised or only one."""
        path, item = self._find_label(feature)
        names = labels.read_names(self._info.directory, path, item.num_classes)
        if names is None and item.num_classes is None:
            raise ArgumentError(f"{self._info.directory} does not list the classes of {path[-1]!r}")
        return names or [str(number) for number in range(item.num_classes or 0)]

    def num_classes(self, feature: str | None = None) -> int:
        """Count the classes of the label `feature`, by default the supervised or only one."""
        _, item = self._find_label(feature)
        return item.num_classes or len(self.label_names(feature))

    def _find(
        self, name: Path | None, path: Path | None, storage_options: Mapping[str, Any] | None
    ) -> Info:
        """Find the dataset, have TFDS prepare it if it is missing, and read its metadata."""
        found = locate(name, path, storage_options)
        directory = prepare(found) if isinstance(found, Missing) else found
        self._info = read_info(directory)
        return self._info

    def _find_label(self, feature: str | None) -> tuple[tuple[str, ...], Item]:
        label_features = {
            "/".join(path): (path, item)
            for path, item in items_of(self._features)
            if isinstance(item, Item) and (item.is_label or item.num_classes)
        }
        names = prefer_supervised(self._info, label_features) if feature is None else [feature]
        if len(names) != 1 or names[0] not in label_features:
            raise ArgumentError(
                f"name one of the labels of {self._info.name}: {list(label_features)}"
            )
        return label_features[names[0]]


def supervised_names(info: Info) -> list[str]:
    """Return the features in a dataset's supervised keys, however those are nested."""
    return _flatten(info.supervised_keys or ())


def prefer_supervised(info: Info, names: Iterable[str]) -> list[str]:
    """Return those of the names that are supervised keys, or all of them if none is."""
    names = list(names)
    supervised = supervised_names(info)
    return [name for name in names if name in supervised] or names


def _flatten(keys: Any) -> list[str]:
    if isinstance(keys, str):
        return [keys]
    branches = keys.values() if isinstance(keys, Mapping) else keys
    return [name for branch in branches for name in _flatten(branch)]
