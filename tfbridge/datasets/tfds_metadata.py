"""What a dataset that TFDS prepared tells of itself."""

from __future__ import annotations

from collections.abc import Mapping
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
    """What TFDS's metadata says of a dataset. `splits` has the number of examples in each."""

    name: str
    config: str | None
    version: str
    directory: str
    splits: dict[str, int]
    features: list[str]
    supervised_keys: Any


class Described:
    """The part of a dataset that finds TFDS's metadata, and answers from it."""

    _info: Info
    _features: Any

    @property
    def info(self) -> DatasetInfo:
        """The `name`, `config`, `version`, `directory`, `splits`, `features`, `supervised_keys`."""
        info = self._info
        counts = {name: sum(split.lengths) for name, split in info.splits.items()}
        names = ["/".join(path) for path, _ in items_of(self._features)]
        directory, keys = str(info.directory), info.supervised_keys
        return DatasetInfo(info.name, info.config, info.version, directory, counts, names, keys)

    def label_names(self, feature: str | None = None) -> list[str]:
        """The name of each class of the label `feature`, by default the supervised or only one."""
        path, item = self._label(feature)
        names = labels.read_names(self._info.directory, path, item.num_classes)
        if names is None and item.num_classes is None:
            raise ArgumentError(f"{self._info.directory} does not list the classes of {path[-1]!r}")
        return names or list(map(str, range(item.num_classes or 0)))

    def num_classes(self, feature: str | None = None) -> int:
        """The number of classes of the label `feature`, by default the supervised or only one."""
        return self._label(feature)[1].num_classes or len(self.label_names(feature))

    def _find(self, name: Path | None, path: Path | None, storage_options: Any) -> Info:
        found = locate(name, path, storage_options)
        self._info = read_info(prepare(found) if isinstance(found, Missing) else found)
        return self._info

    def _label(self, feature: str | None) -> tuple[tuple[str, ...], Item]:
        found = {
            "/".join(path): (path, item)
            for path, item in items_of(self._features)
            if isinstance(item, Item) and (item.is_label or item.num_classes)
        }
        names = preferred(self._info, found) if feature is None else [feature]
        if len(names) != 1 or names[0] not in found:
            raise ArgumentError(f"name one of the labels of {self._info.name}: {list(found)}")
        return found[names[0]]


def supervised_names(info: Info) -> list[str]:
    def flat(keys: Any) -> list[str]:
        if isinstance(keys, str):
            return [keys]
        return [
            k for own in (keys.values() if isinstance(keys, Mapping) else keys) for k in flat(own)
        ]

    return flat(info.supervised_keys or ())


def preferred(info: Info, names: Any) -> list[str]:
    return [name for name in names if name in supervised_names(info)] or list(names)
