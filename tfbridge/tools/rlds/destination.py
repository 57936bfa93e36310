"""The directory that gets a split of episodes: its names, its other splits, and its metadata."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tfbridge.errors import ArgumentError
from tfbridge.storage.discovery import Path
from tfbridge.storage.location import Location
from tfbridge.storage.staging import ShardNames, output_directory, output_set
from tfbridge.tfds import describing
from tfbridge.tfds.features import FEATURES_FILE, Feature, items_by_key, read_features
from tfbridge.tfds.info import INFO_FILE, Info, read_info
from tfbridge.tfds.location import VERSION
from tfbridge.tfds.protojson import open_json
from tfbridge.tools.common import dataset_files
from tfbridge.tools.rlds.schema import find_difference
from tfbridge.writing.claims import claim_output

_SPLIT_NAME = re.compile(r"\w[\w-]*", re.ASCII)
_DEFAULT_VERSION = "1.0.0"


class Destination:
    """One split of a dataset's directory. `output` stages its shards, and must be entered.

    `source` is what the episodes are read from, which the split must not replace.
    """

    def __init__(self, directory: Path, split: str, overwrite: bool, source: object) -> None:
        if not isinstance(split, str) or not _SPLIT_NAME.fullmatch(split) or split == "all":
            raise ArgumentError(
                f'split must be a name of letters, digits, "_" and "-", other than "all", not '
                f"{split!r}"
            )
        self._directory = output_directory(directory)
        self._split = split
        info = self._existing_info()
        self._name, self._version = _name_and_version(self._directory)
        if info is not None:
            self._name = info.name
        self._names = ShardNames(self._directory / f"{self._name}-{split}.tfrecord", suffix="")
        claim_output(self._names.path)
        if info is not None and split in info.splits and not overwrite:
            raise ArgumentError(
                f"{self._directory} has a split {split!r} already. Replace it with overwrite=True, "
                "or name another split."
            )
        inputs = dataset_files(source, self._names.stem)
        # All splits share one hidden directory, and so one lock, as they share the metadata.
        self.output = output_set(
            self._directory, self._name, self._names.members, overwrite, inputs
        )

    def require_features(self, features: Feature) -> None:
        """Raise if the directory has other splits, whose features are not these."""
        info = self._info_with_other_splits()
        if info is None:
            return
        stored = read_features(info)
        if stored == features:
            return
        others = ", ".join(repr(name) for name in info.splits if name != self._split)
        difference = find_difference(
            items_by_key(stored or {}),
            f"the split {others}",
            items_by_key(features),
            "the episodes",
        )
        raise ArgumentError(
            f"{self._directory}: {difference or f'the split {others} has other lists'}. All splits "
            "have the same features: make them alike, or write to another directory."
        )

    def publish(self, features: Feature, shard_lengths: Sequence[int], num_bytes: int) -> list[str]:
        """Publish the staged shards together with the metadata, and return the shards' paths."""
        self.require_features(features)  # A bucket has no lock, so a split may have come since.
        info = describing.new_info(self._name, self._version)
        if self._existing_info():
            with open_json(self._directory / INFO_FILE) as content:
                info = content
        metadata = {}
        if self._info_with_other_splits() is None:
            metadata[FEATURES_FILE] = describing.describe_feature(features)
        metadata[INFO_FILE] = describing.with_split(info, self._split, shard_lengths, num_bytes)

        num_shards = len(shard_lengths)
        for number, content in enumerate(metadata.values(), start=num_shards):
            sink = self.output.sink(number, compression=None)
            sink.write(describing.to_bytes(content))
            sink.close()
        return self.output.publish([*self._names.of(num_shards), *metadata])[:num_shards]

    def _existing_info(self) -> Info | None:
        if (self._directory / INFO_FILE).is_file():
            return read_info(self._directory)
        return None

    def _info_with_other_splits(self) -> Info | None:
        info = self._existing_info()
        if info is not None and info.splits.keys() - {self._split}:
            return info
        return None


def _name_and_version(directory: Location) -> tuple[str, str]:
    """Return those of a new dataset, from the end of its directory: NAME/1.0.0, or just NAME."""
    name = directory.name
    version = _DEFAULT_VERSION
    if VERSION.fullmatch(name):
        version = name
        name = directory.parent.name
    name = re.sub(r"\W", "_", name, flags=re.ASCII)  # TFDS allows no other characters,
    if not name[:1].isalpha():  # and wants a letter first.
        name = f"dataset_{name}"
    return name, version
