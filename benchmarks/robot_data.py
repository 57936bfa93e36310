"""RLDS datasets for benchmarks: one with real JPEGs, and the frame index of a far larger one."""

from __future__ import annotations

import io
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import tfbridge
from tfbridge.backends.selection import Backend
from tfbridge.episodes.index.codec import FrameIndexes
from tfbridge.episodes.index.file_format import FrameIndex, Head
from tfbridge.episodes.index.schema import CELL, IN_HEAP, NUMBERS, TEXT, columns_of
from tfbridge.records.format.framing import OVERHEAD, header_for
from tfbridge.records.format.shard import Shard
from tfbridge.sidecars.store import sidecar_directories
from tfbridge.storage.discovery import locate
from tfbridge.tfds.features import read_features
from tfbridge.tfds.info import read_info

SIDE, CAMERAS, STEPS, EPISODES_A_SHARD = 256, ("image_0", "image_1"), 38, 25
DROID_SHARDS, DROID_EPISODES_A_SHARD, DROID_STEPS, DROID_IMAGE_BYTES = 2048, 37, 357, 20_000


def _node(kind: str, key: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": f"tensorflow_datasets.core.features.module.{kind}", key: content}


def _tensor(dtype: str, *sizes: int) -> dict[str, Any]:
    return _node("Tensor", "tensor", dtype=dtype, shape={"dimensions": sizes})


def _image(*sizes: int) -> dict[str, Any]:
    return _node("Image", "image", dtype="uint8", shape={"dimensions": [*sizes, 3]})


def _dict(**features: Any) -> dict[str, Any]:
    return _node("FeaturesDict", "featuresDict", features=features)


def _describe(directory: Path, lengths: list[int], **step: Any) -> list[Path]:
    """Write TFDS's metadata, and return the paths that it gives the shards."""
    steps = _node("Dataset", "sequence", feature=_dict(**step), length=-1)
    features = _dict(steps=steps, episode_metadata=_dict(file_path=_node("Text", "text")))
    info = {"name": "robot", "splits": [{"name": "train", "shardLengths": lengths}]}
    directory.mkdir(parents=True)
    (directory / "features.json").write_text(json.dumps(features))
    (directory / "dataset_info.json").write_text(json.dumps(info))
    count = len(lengths)
    return [directory / f"robot-train.tfrecord-{n:05d}-of-{count:05d}" for n in range(count)]


def camera_images(folder: Path) -> list[bytes]:
    """The folder's photographs at the cameras' size, as TFDS encodes a JPEG."""
    images = []
    for path in sorted(folder.iterdir()):
        image = Image.open(path).convert("RGB").resize((SIDE, SIDE), Image.LANCZOS)
        image.save(file := io.BytesIO(), "JPEG", quality=95)
        images.append(file.getvalue())
    return images


def write_episodes(directory: Path, images: list[bytes], count: int) -> np.ndarray:
    """Write episodes like Bridge's. Returns each image's size, as [episode, step, camera]."""
    observation = _dict(**dict.fromkeys(CAMERAS, _image(SIDE, SIDE)), state=_tensor("float32", 7))
    step = {"observation": observation, "action": _tensor("float32", 7)}
    lengths = [EPISODES_A_SHARD] * (count // EPISODES_A_SHARD)
    paths = _describe(directory, lengths, **step, language_instruction=_node("Text", "text"))
    rng = np.random.default_rng(0)
    chosen = rng.integers(len(images), size=(len(paths), EPISODES_A_SHARD, STEPS, len(CAMERAS)))
    for path, episodes in zip(paths, chosen):
        with tfbridge.RecordWriter(path) as writer:
            for episode in episodes:
                cameras = zip(CAMERAS, episode.T)
                record = {f"steps/observation/{k}": [images[n] for n in own] for k, own in cameras}
                for key in "steps/action", "steps/observation/state":
                    record[key] = rng.normal(size=7 * STEPS).astype(np.float32)
                record["steps/language_instruction"] = ["put the spoon in the pot"] * STEPS
                writer.write({**record, "episode_metadata/file_path": "episode"})
    return np.array(list(map(len, images)))[chosen].reshape(-1, STEPS, len(CAMERAS))


def write_large_index(directory: Path, index_dir: Path, num_shards: int) -> None:
    """Write the frame index of a dataset with DROID's features, whose shards are sparse files."""
    sizes = {"cartesian": 6, "gripper": 1, "joint": 7}
    positions = {f"{part}_position": _tensor("float64", size) for part, size in sizes.items()}
    speeds = {f"{part}_velocity": _tensor("float64", size) for part, size in sizes.items()}
    cameras = "exterior_image_1_left", "exterior_image_2_left", "wrist_image_left"
    step = {
        "action": _tensor("float64", 7),
        "action_dict": _dict(**positions, **speeds),
        "observation": _dict(**positions, **dict.fromkeys(cameras, _image(180, 320))),
        **dict.fromkeys(("reward", "discount"), _tensor("float32")),
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), _tensor("bool")),
        **{f"language_instruction{n}": _node("Text", "text") for n in ("", "_2", "_3")},
    }
    paths = _describe(directory, [DROID_EPISODES_A_SHARD] * num_shards, **step)
    columns = columns_of("robot", read_features(read_info(locate(directory))))[0]
    store, index = (
        FrameIndexes(columns, Backend("python"), sidecar_directories(index_dir)).store,
        _shard_index(columns),
    )
    for path in paths:
        path.write_bytes(header_for(int(index.head.offsets[1]) - OVERHEAD))
        os.truncate(path, int(index.head.offsets[-1]))
        store.save([Shard.at(str(path))], lambda _: index)


def _shard_index(columns: Any) -> FrameIndex:
    count, text, rng = (
        DROID_EPISODES_A_SHARD,
        b"put the marker in the cup",
        np.random.default_rng(0),
    )
    entries = {}
    for column in columns:
        entries[column.key] = own = np.zeros(count * DROID_STEPS**column.is_of_steps, column.held)
        if column.kind == NUMBERS:
            own[...] = rng.normal(size=own.shape)
        else:
            place = (IN_HEAP, len(text)) if column.kind == TEXT else (0, DROID_IMAGE_BYTES)
            own[...] = np.array((*place, 0), CELL)
    ends = np.arange(count + 1)
    record_bytes = 3 * DROID_IMAGE_BYTES * DROID_STEPS
    head = Head(ends * record_bytes, np.full(count, DROID_STEPS), ends * len(text))
    return FrameIndex(head, entries, np.frombuffer(text * count, np.uint8))
