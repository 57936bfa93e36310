"""The TFDS builder that `write_episodes` replaces, as the usual template for RLDS has it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from generating.robots import ACTION_SIZE, CAMERAS, SIDE, Episode


def write_with_tfds(episodes: Iterable[Episode], data_dir: Path, image_format: str) -> float:
    """Prepare the episodes as DATA_DIR/robot/1.0.0. Return the seconds, less TensorFlow's start."""
    import tensorflow as tf
    from offline_tfds import tfds, written

    features = tfds.features
    image = features.Image(shape=(SIDE, SIDE, 3), encoding_format=image_format)
    vector = features.Tensor(shape=(ACTION_SIZE,), dtype=np.float32)
    step = {
        "observation": {**dict.fromkeys(CAMERAS, image), "state": vector},
        "action": vector,
        "language_instruction": features.Text(),
        **dict.fromkeys(("is_first", "is_last", "is_terminal"), features.Scalar(np.bool_)),
    }
    episode = {"steps": features.Dataset(step), "episode_metadata": {"file_path": features.Text()}}

    class Robot(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> tfds.core.DatasetInfo:
            return tfds.core.DatasetInfo(
                builder=self, features=features.FeaturesDict(episode), disable_shuffling=True
            )

        def _split_generators(self, _: object) -> dict[str, object]:
            return {"train": self._generate_examples()}

        def _generate_examples(self) -> Iterator[tuple[int, Episode]]:
            for number, given in enumerate(episodes):
                yield number, {**given, "steps": _as_steps(given["steps"])}

    tf.image.encode_png(np.zeros((1, 1, 3), np.uint8))  # Starts the runtime.
    Robot(data_dir=data_dir).info.features.get_serialized_info()  # Imports what TFDS defers.
    started = time.perf_counter()
    written(Robot, data_dir, num_shards=1)
    return time.perf_counter() - started


def _as_steps(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a dict for each step, with the flags of RLDS."""
    num_steps = len(columns["action"])
    return [
        {
            "observation": {key: column[step] for key, column in columns["observation"].items()},
            "action": columns["action"][step],
            "language_instruction": columns["language_instruction"][step],
            "is_first": step == 0,
            "is_last": step == num_steps - 1,
            "is_terminal": step == num_steps - 1,
        }
        for step in range(num_steps)
    ]
