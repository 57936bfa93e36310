"""Turn HDF5 demonstrations, as robomimic and ALOHA store them, into an RLDS dataset.

    python examples/hdf5_to_rlds.py lift/image.hdf5 --output data/lift/1.0.0 --task "lift the cube"
    python examples/hdf5_to_rlds.py episode_*.hdf5 --output data/aloha/1.0.0 --jpeg-quality 95

It needs h5py, which `pip install h5py` installs. `Frames("lift", "data")` then reads the result.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from tfbridge import TFBridgeError, decode_image, write_episodes

Episode = dict[str, Any]


def robomimic_steps(file: h5py.File) -> Iterator[dict[str, Any]]:
    """Yield the steps of each of the file's groups data/demo_0, data/demo_1 and on."""
    for name in sorted(file["data"], key=lambda name: int(name.rpartition("_")[2])):
        demo = file["data"][name]
        observation = {key: column[()] for key, column in demo["obs"].items()}
        steps = {"observation": observation, "action": demo["actions"][()]}
        if "rewards" in demo:
            steps["reward"] = demo["rewards"][()]
        yield steps


def aloha_steps(file: h5py.File) -> Iterator[dict[str, Any]]:
    """Yield the steps of the file's one episode."""
    stored = file["observations"]
    observation = {key: stored[key][()] for key in stored if key != "images"}
    for camera, images in stored["images"].items():
        if file.attrs.get("compress"):
            # ALOHA gave RGB to OpenCV, which expects BGR, so its JPEGs have red and blue swapped.
            pixels = [decode_image(jpeg.tobytes())[:, :, ::-1] for jpeg in images]
            observation[camera] = np.stack(pixels)
        else:
            observation[camera] = images[()]
    yield {"observation": observation, "action": file["action"][()]}


def read_episodes(paths: list[str], task: str | None) -> Iterator[Episode]:
    for path in paths:
        with h5py.File(path, "r") as file:
            read_steps = robomimic_steps if "data" in file else aloha_steps
            for steps in read_steps(file):
                if task is not None:
                    steps["language_instruction"] = task
                yield {"steps": steps, "episode_metadata": {"file_path": path}}


def image_keys(episode: Episode) -> list[str]:
    """Return the keys of the observations that are uint8 [steps, H, W, C]."""
    columns = episode["steps"]["observation"]
    cameras = [key for key in columns if columns[key].dtype == np.uint8 and columns[key].ndim == 4]
    return [f"observation/{camera}" for camera in cameras]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", help="HDF5 files")
    parser.add_argument("--output", required=True, help="the directory DATA_DIR/NAME/VERSION")
    parser.add_argument("--split", default="train")
    parser.add_argument("--task", help="the instruction of every step")
    parser.add_argument("--jpeg-quality", type=int, help="store JPEG; by default lossless PNG")
    parser.add_argument("--overwrite", action="store_true", help="replace the split")
    args = parser.parse_args()
    try:
        report = write_episodes(
            read_episodes(args.paths, args.task),
            args.output,
            args.split,
            images=image_keys(next(read_episodes(args.paths, args.task))),
            jpeg_quality=args.jpeg_quality,
            overwrite=args.overwrite,
        )
    except TFBridgeError as error:
        raise SystemExit(f"error: {error}") from None
    print(f"wrote {report['episodes']} episodes of {report['steps']} steps to {args.output}")


if __name__ == "__main__":
    main()
