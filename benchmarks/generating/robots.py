"""Write an RLDS dataset like Bridge, with real JPEGs, and the TFDS metadata of any such dataset."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import tfbridge
from generating.images import find_jpegs

SIDE = 256
CAMERAS = ("image_0", "image_1")
STEPS = 38
EPISODES_PER_SHARD = 25
ACTION_SIZE = 7

# What a frame holds, for every loader that reads this dataset.
IMAGE_KEYS = [f"observation/{camera}" for camera in CAMERAS]
HISTORY = [-1, 0]
WINDOWS = {"action": [0, 1, 2, 3], **dict.fromkeys(IMAGE_KEYS, HISTORY)}
RESIZED = 224

Feature = dict[str, object]  # A node of TFDS's features.json.
Episode = dict[str, Any]  # As `tfbridge.write_episodes` takes it.


def _feature(kind: str, key: str, **content: object) -> Feature:
    return {"pythonClassName": f"tensorflow_datasets.core.features.module.{kind}", key: content}


def tensor_feature(dtype: str, *sizes: int) -> Feature:
    return _feature("Tensor", "tensor", dtype=dtype, shape={"dimensions": sizes})


def image_feature(height: int, width: int) -> Feature:
    return _feature("Image", "image", dtype="uint8", shape={"dimensions": [height, width, 3]})


def text_feature() -> Feature:
    return _feature("Text", "text")


def dict_feature(**features: Feature) -> Feature:
    return _feature("FeaturesDict", "featuresDict", features=features)


def write_metadata(directory: Path, shard_lengths: list[int], step: Feature) -> list[Path]:
    """Write TFDS's metadata, and return the paths that it gives the shards."""
    steps = _feature("Dataset", "sequence", feature=step, length=-1)
    features = dict_feature(steps=steps, episode_metadata=dict_feature(file_path=text_feature()))
    info = {"name": "robot", "splits": [{"name": "train", "shardLengths": shard_lengths}]}
    directory.mkdir(parents=True)
    (directory / "features.json").write_text(json.dumps(features))
    (directory / "dataset_info.json").write_text(json.dumps(info))
    count = len(shard_lengths)
    return [directory / f"robot-train.tfrecord-{i:05d}-of-{count:05d}" for i in range(count)]


def camera_images(folder: Path) -> list[bytes]:
    """Return the folder's photographs at the cameras' size, as TFDS encodes a JPEG."""
    images = []
    for path in find_jpegs(folder):
        image = Image.open(path).convert("RGB").resize((SIDE, SIDE), Image.LANCZOS)
        file = io.BytesIO()
        image.save(file, "JPEG", quality=95)
        images.append(file.getvalue())
    return images


def recorded_episodes(images: Sequence[bytes | np.ndarray], count: int) -> Iterator[Episode]:
    """Yield `count` episodes whose cameras show these files or arrays, picked at random."""
    rng = np.random.default_rng(0)
    for number in range(count):
        observation: dict[str, object] = {
            camera: [images[index] for index in rng.integers(len(images), size=STEPS)]
            for camera in CAMERAS
        }
        observation["state"] = rng.normal(size=(STEPS, ACTION_SIZE)).astype(np.float32)
        steps = {
            "observation": observation,
            "action": rng.normal(size=(STEPS, ACTION_SIZE)).astype(np.float32),
            "language_instruction": ["put the spoon in the pot"] * STEPS,
        }
        yield {"steps": steps, "episode_metadata": {"file_path": f"episode-{number}"}}


def write_episodes(directory: Path, images: list[bytes], count: int) -> np.ndarray:
    """Write `count` episodes in whole shards. Return the images' sizes: [episode, step, camera]."""
    cameras = dict.fromkeys(CAMERAS, image_feature(SIDE, SIDE))
    step = dict_feature(
        observation=dict_feature(**cameras, state=tensor_feature("float32", ACTION_SIZE)),
        action=tensor_feature("float32", ACTION_SIZE),
        language_instruction=text_feature(),
    )
    paths = write_metadata(directory, [EPISODES_PER_SHARD] * (count // EPISODES_PER_SHARD), step)
    rng = np.random.default_rng(0)
    chosen = rng.integers(len(images), size=(len(paths), EPISODES_PER_SHARD, STEPS, len(CAMERAS)))
    for path, episodes in zip(paths, chosen):
        with tfbridge.RecordWriter(path) as writer:
            for image_numbers in episodes:
                writer.write(_make_episode(images, image_numbers, rng))
    sizes = np.array([len(image) for image in images])
    return sizes[chosen].reshape(-1, STEPS, len(CAMERAS))


def _make_episode(
    images: list[bytes], image_numbers: np.ndarray, rng: np.random.Generator
) -> dict[str, object]:
    episode: dict[str, object] = {}
    for key, numbers in zip(IMAGE_KEYS, image_numbers.T):
        episode[f"steps/{key}"] = [images[number] for number in numbers]
    for key in "steps/action", "steps/observation/state":
        episode[key] = rng.normal(size=ACTION_SIZE * STEPS).astype(np.float32)
    episode["steps/language_instruction"] = ["put the spoon in the pot"] * STEPS
    episode["episode_metadata/file_path"] = "episode"
    return episode
