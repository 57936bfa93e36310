"""Two small RLDS datasets, laid out as Bridge and LIBERO are. A dot walks to the centre."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from tfbridge import write_episodes

EPISODES = 40
# Each one's cameras with their side, and the unit of its actions.
DATASETS = {
    "bridge_dataset": ({"image_0": 64}, 0.02),
    "libero_spatial_no_noops": ({"image": 48, "wrist_image": 24}, 1.0),
}


def write_datasets(data_dir: Path) -> None:
    for name, (cameras, unit) in DATASETS.items():
        rng = np.random.default_rng(len(cameras))
        episodes = [_episode(rng, cameras, unit) for _ in range(EPISODES)]
        images = [f"observation/{camera}" for camera in cameras]
        write_episodes(episodes, data_dir / name / "1.0.0", images=images, jpeg_quality=75)


def _episode(rng: np.random.Generator, cameras: dict[str, int], unit: float) -> dict[str, Any]:
    places = rng.uniform(-0.8, 0.8, 2) * 0.9 ** np.arange(rng.integers(8, 16))[:, None]
    actions = np.zeros((len(places), 7), np.float32)
    actions[:, :2] = -unit * places
    actions[:, 6] = np.hypot(*places.T) < 0.3  # It grips there.
    seen = {name: [_picture(place, side) for place in places] for name, side in cameras.items()}
    steps = {"observation": seen, "action": actions, "language_instruction": "go to the centre"}
    return {"steps": steps}


def _picture(place: np.ndarray, side: int) -> Image.Image:
    image = Image.new("RGB", (side, side), "navy")
    centre = (place + 1) * side / 2
    ImageDraw.Draw(image).ellipse([*(centre - side / 10), *(centre + side / 10)], "yellow")
    return image
