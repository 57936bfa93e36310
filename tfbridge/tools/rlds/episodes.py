"""`write_episodes`: checks the arguments, writes a record for each episode, and describes them."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tfbridge import limits
from tfbridge.errors import ArgumentError, InputError, add_location, require_int
from tfbridge.example.encode import encode_large_example
from tfbridge.host.cores import allowed_cores
from tfbridge.host.prefetch import thread_pool
from tfbridge.records.format.encoding import frame_record
from tfbridge.storage.discovery import Path
from tfbridge.tools.common import MAX_IMAGE_THREADS, Report, progress
from tfbridge.tools.convert.items.rows import is_skipped
from tfbridge.tools.rlds.columns import STEP_PREFIX, Stored, episode_columns, store_column
from tfbridge.tools.rlds.destination import Destination
from tfbridge.tools.rlds.images import ImageEncoder
from tfbridge.tools.rlds.schema import Schema
from tfbridge.writing.shard_files import DEFAULT_SHARD_BYTES, FilledShards

_MAX_JPEG_QUALITY = 100


def write_episodes(
    episodes: Iterable[Mapping[str, Any]],
    directory: Path,
    split: str = "train",
    *,
    images: Sequence[str] = (),
    jpeg_quality: int | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    num_threads: int | None = None,
    overwrite: bool = False,
) -> Report:
    """Write robot episodes as a split of an RLDS dataset, which `Frames` and TFDS read.

    Dtypes are kept exactly, and all episodes must have the same keys, dtypes and shapes.
    "is_first", "is_last" and "is_terminal" are added to steps that lack them. See docs/writing.md.

    Args:
        episodes: any iterable of nested dicts, with the steps under "steps" and the episode's own
            features beside them. The steps are a dict of columns, or a list of dicts.
        directory: local or in a bucket, and named as TFDS expects: "DATA_DIR/NAME/1.0.0".
        split: the split's name. The directory may hold others, with the same features.
        images: the keys that hold images, such as "observation/image". An image is uint8
            [H, W, C] or uint16 [H, W, 1], or a JPEG's or PNG's bytes, which are kept as they are.
        jpeg_quality: store grey and RGB arrays as JPEG, with this quality from 1 to 100. By default
            they are PNG, which changes no pixel.
        max_shard_bytes: start a new shard before this size is passed.
        num_threads: for encoding images; by default one for each core.
        overwrite: replace a split of this name.

    Returns:
        A dict.

        `directory`: the dataset's, which `Frames` and `TFDSDataset` take.
        `files`: the paths of the split's shards.
        `episodes`, `steps`: how many were written.
    """
    if isinstance(episodes, (Mapping, str, bytes)) or not _is_iterable(episodes):
        raise ArgumentError(
            f"episodes must be a list, a generator or a dataset of them, not "
            f"{type(episodes).__name__}. Put a single episode in a list."
        )
    image_names = [images] if isinstance(images, str) else list(images or ())
    if jpeg_quality is not None:
        jpeg_quality = require_int("jpeg_quality", jpeg_quality, 1)
        if jpeg_quality > _MAX_JPEG_QUALITY:
            raise ArgumentError(f"jpeg_quality must be at most 100, not {jpeg_quality}")
    max_shard_bytes = require_int("max_shard_bytes", max_shard_bytes, 1)
    if num_threads is None:
        num_threads = min(allowed_cores(), MAX_IMAGE_THREADS)
    num_threads = require_int("num_threads", num_threads, 1)
    destination = Destination(directory, split, overwrite, episodes)

    with destination.output as output, thread_pool(num_threads) as pool:
        image_encoder = ImageEncoder(jpeg_quality, pool, num_threads)
        encoder = _EpisodeEncoder(image_names, image_encoder, destination)
        shards = FilledShards(functools.partial(output.sink, compression=None), max_shard_bytes)
        with progress("Writing", None, " episodes") as bar:
            for episode in _iterate(episodes):
                shards.add_frame(frame_record(encoder.encode(episode)))
                bar.update()
        shards.close()
        if not encoder.num_steps:
            raise InputError(
                f"the {encoder.num_episodes} episodes hold no steps. Give some that do."
            )
        files = destination.publish(encoder.schema.tree(), shards.lengths, encoder.num_bytes)
    return {
        "directory": output.directory.reported,
        "files": files,
        "episodes": encoder.num_episodes,
        "steps": encoder.num_steps,
    }


def _is_iterable(value: object) -> bool:
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _iterate(episodes: Iterable[object]) -> Iterator[object]:
    """Return the episodes. Our own datasets give them singly, whatever the batches and ranks."""
    if sys.modules.get("torch"):  # Otherwise it is none of ours.
        from tfbridge.datasets.epoch_samples import as_samples

        samples = as_samples(episodes)
        if samples is not None:
            return itertools.filterfalse(is_skipped, _by_index(samples))
    if hasattr(episodes, "__iter__"):
        return iter(episodes)
    return _by_index(episodes)


def _by_index(dataset: Any) -> Iterator[object]:
    """Yield the items of a map-style dataset, which need not raise IndexError at its end."""
    for index in range(len(dataset)):
        yield dataset[index]


class _EpisodeEncoder:
    """Encodes episodes one after another, counts them, and checks that they are alike."""

    def __init__(
        self, image_names: Sequence[str], image_encoder: ImageEncoder, destination: Destination
    ) -> None:
        self._image_names = image_names
        self._image_encoder = image_encoder
        self._destination = destination
        self.schema = Schema()
        self.num_episodes = 0
        self.num_steps = 0
        self.num_bytes = 0

    def encode(self, episode: object) -> bytes:
        """Return an episode's payload. It is done with the episode's arrays when it returns."""
        name = f"episode {self.num_episodes}"
        try:
            columns, num_steps = episode_columns(episode)
            stored = self._store(columns, must_have_images=num_steps > 0 and not self.num_steps)
            payload = encode_large_example({key: column.values for key, column in stored.items()})
            if len(payload) > limits.current["record_bytes"]:
                raise InputError(
                    f"it takes {len(payload):,} bytes, which is more than a record may. Name its "
                    "images in images=, pass jpeg_quality, or cut it into several episodes."
                )
        except Exception as error:
            add_location(error, name, "writing")
            raise
        self.schema.add({key: column.item for key, column in stored.items()}, name)
        if num_steps and not self.num_steps:  # All features are known now, so fail early.
            self._destination.require_features(self.schema.tree())
        self.num_episodes += 1
        self.num_steps += num_steps
        self.num_bytes += len(payload)
        return payload

    def _store(self, columns: Mapping[str, Any], must_have_images: bool) -> dict[str, Stored]:
        image_keys = self._find_images(columns, must_have_images)
        stored = {}
        for key, values in columns.items():
            try:
                if key in image_keys:
                    stored[key] = self._image_encoder.store(values)
                else:
                    stored[key] = store_column(values)
            except InputError as error:
                raise InputError(f"{key!r}: {error}") from None
        return stored

    def _find_images(self, keys: Collection[str], must_exist: bool) -> set[str]:
        """Return the keys that `images` names. A name may leave out "steps/"."""
        image_keys = set()
        for name in self._image_names:
            found = {name, f"{STEP_PREFIX}{name}"}.intersection(keys)
            if must_exist and not found:
                raise ArgumentError(f"images names {name!r}, and the keys are {sorted(keys)}")
            image_keys |= found
        return image_keys
