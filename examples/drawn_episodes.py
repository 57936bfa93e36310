"""Two small RLDS datasets, laid out as Bridge and LIBERO are. A dot walks to the centre."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from tfbridge import RecordWriter

EPISODES = 40
# Each one's cameras with their side, and the unit of its actions.
DATASETS = {
    "bridge_dataset": ({"image_0": 64}, 0.02),
    "libero_spatial_no_noops": ({"image": 48, "wrist_image": 24}, 1.0),
}


def write_datasets(data_dir: Path) -> None:
    for name, (cameras, unit) in DATASETS.items():
        (directory := data_dir / name / "1.0.0").mkdir(parents=True)
        info = {"name": name, "splits": [{"name": "train", "shardLengths": [EPISODES]}]}
        (directory / "dataset_info.json").write_text(json.dumps(info))
        (directory / "features.json").write_text(json.dumps(_features(cameras)))
        rng = np.random.default_rng(len(cameras))
        with RecordWriter(directory / f"{name}-train.tfrecord-00000-of-00001") as writer:
            for _ in range(EPISODES):
                writer.write(_episode(rng, cameras, unit))


def _episode(rng: np.random.Generator, cameras: dict[str, int], unit: float) -> dict[str, Any]:
    places = rng.uniform(-0.8, 0.8, 2) * 0.9 ** np.arange(rng.integers(8, 16))[:, None]
    actions = np.zeros((len(places), 7), np.float32)
    actions[:, :2], actions[:, 6] = -unit * places, np.hypot(*places.T) < 0.3  # It grips there.
    seen = {
        f"steps/observation/{name}": [_picture(place, side) for place in places]
        for name, side in cameras.items()
    }
    words = ["go to the centre"] * len(places)
    return {**seen, "steps/action": actions.ravel(), "steps/language_instruction": words}


def _picture(place: np.ndarray, side: int) -> bytes:
    image, centre = Image.new("RGB", (side, side), "navy"), (place + 1) * side / 2
    ImageDraw.Draw(image).ellipse([*(centre - side / 10), *(centre + side / 10)], "yellow")
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _features(cameras: dict[str, int]) -> dict[str, Any]:
    def node(kind: str, key: str, **content: Any) -> dict[str, Any]:
        return {"pythonClassName": f"tensorflow_datasets.core.features.{kind}", key: content}

    def group(**features: Any) -> dict[str, Any]:
        return node("features_dict.FeaturesDict", "featuresDict", features=features)

    images = {
        name: node("image_feature.Image", "image", shape={"dimensions": [side, side, 3]})
        for name, side in cameras.items()
    }
    step = group(
        observation=group(**images),
        action=node("tensor_feature.Tensor", "tensor", dtype="float32", shape={"dimensions": [7]}),
        language_instruction=node("text_feature.Text", "text"),
    )
    return group(steps=node("dataset_feature.Dataset", "sequence", feature=step, length=-1))
