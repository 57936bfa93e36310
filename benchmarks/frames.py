"""`Frames` against a tf.data pipeline that gives the same pixels; and its memory, reads and start.

    python benchmarks/frames.py FOLDER_OF_JPEGS

Each frame has two cameras of 256 pixels in a window of 2, resized to 224, and a chunk of 4 actions.
Every figure comes from a fresh process.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import robot_data
from robot_data import CAMERAS, SIDE
from rounds import apart, counter, interleaved, spread

import tfbridge

HISTORY, CHUNK, RESIZED, SHUFFLE_BUFFER, WARM_BATCHES = [-1, 0], [0, 1, 2, 3], 224, 1000, 4
IMAGE_KEYS = [f"observation/{camera}" for camera in CAMERAS]


def frames_of(directory: Path, batch_size: int, shuffle: bool) -> Any:
    windows = {"action": CHUNK, **dict.fromkeys(IMAGE_KEYS, HISTORY)}
    options = {"resize": RESIZED, "batch_size": batch_size, "shuffle": shuffle}
    return tfbridge.Frames(directory, windows=windows, **options)


def ours(directory: Path, batch_size: int, shuffle: bool) -> Iterator[Any]:
    loader = tfbridge.Loader(frames_of(directory, batch_size, shuffle))
    return itertools.chain.from_iterable(itertools.repeat(loader))


def tf_data(directory: Path, batch_size: int, shuffle: bool) -> Iterator[Any]:
    """As Octo does it: windows of encoded images are shuffled, and then decoded in parallel."""
    import tensorflow as tf

    listed = functools.partial(tf.io.FixedLenSequenceFeature, allow_missing=True)
    specs = {key: listed((), tf.string) for key in (*IMAGE_KEYS, "language_instruction")}
    specs.update({key: listed((7,), tf.float32) for key in ("action", "observation/state")})

    def chunked(record: Any) -> Any:
        parsed = tf.io.parse_single_example(record, {f"steps/{k}": v for k, v in specs.items()})
        steps = {key: parsed[f"steps/{key}"] for key in specs}
        length = tf.shape(steps["action"])[0]
        for key, offsets in {"action": CHUNK, **dict.fromkeys(IMAGE_KEYS, HISTORY)}.items():
            wanted = tf.range(length)[:, None] + offsets
            rows = tf.clip_by_value(wanted, 0, length - 1)
            steps[key], steps[f"{key}_is_pad"] = tf.gather(steps[key], rows), rows != wanted
        return steps

    def resized(data: Any) -> Any:
        image = tf.ensure_shape(tf.io.decode_jpeg(data, 3), (SIDE, SIDE, 3))
        image = tf.image.resize(image, (RESIZED, RESIZED), "lanczos3", antialias=True)
        return tf.cast(tf.clip_by_value(tf.round(image), 0, 255), tf.uint8)

    def decoded(frame: Any) -> Any:
        stacks = {
            k: tf.stack([resized(frame[k][n]) for n in range(len(HISTORY))]) for k in IMAGE_KEYS
        }
        return {**frame, **stacks}

    auto, paths = tf.data.AUTOTUNE, sorted(map(str, directory.glob("*.tfrecord-*")))
    dataset = tf.data.TFRecordDataset(paths, num_parallel_reads=auto if shuffle else None).repeat()
    dataset = dataset.map(chunked, auto).unbatch()
    dataset = dataset.shuffle(SHUFFLE_BUFFER) if shuffle else dataset
    dataset = dataset.map(decoded, auto, deterministic=not shuffle).batch(batch_size)
    return dataset.prefetch(auto).as_numpy_iterator()  # type: ignore[no-any-return]


def first_frames(source: Any, directory: Path) -> dict[str, Any]:
    return {key: np.asarray(own) for key, own in next(source(directory, 96, False)).items()}


def differing_share(directory: Path) -> float:
    """The share of pixel values in which the two differ. Any other difference is an error."""
    own, other = (apart(first_frames, source, directory) for source in (ours, tf_data))
    gaps = np.abs([own[key].astype(int) - other[key] for key in IMAGE_KEYS])
    is_same = all((own[key] == other[key]).all() for key in other.keys() - set(IMAGE_KEYS))
    if not is_same or gaps.max() > 1 or gaps.mean() >= 0.001:
        raise SystemExit("the two pipelines give different frames")
    return float(gaps.mean())


def rate(source: Any, directory: Path, batch_size: int, seconds: float) -> float:
    batches, count = source(directory, batch_size, True), 0
    for _ in range(WARM_BATCHES):
        next(batches)
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        count += len(next(batches)["action"])
    return count / elapsed


def footprint(source: Any, directory: Path, batch_size: int, count: int) -> float:
    """The peak of resident memory beyond importing torch, in MB, over so many frames."""
    import torch  # noqa: F401

    before = counter("status", "VmRSS")
    for _batch in itertools.islice(source(directory, batch_size, True), count // batch_size):
        pass
    return (counter("status", "VmHWM") - before) * 1024 / 1e6


def bytes_read(directory: Path, batch_size: int) -> int:
    """What a shuffled epoch asks the system for, the index included."""
    frames = frames_of(directory, batch_size, True)
    before = counter("io", "rchar")
    for _batch in frames:
        pass
    return counter("io", "rchar") - before


def indexing_seconds(directory: Path) -> float:
    started = time.perf_counter()
    tfbridge.build_indexes(directory, frames=True)
    return time.perf_counter() - started


def standardise(episode: Any) -> Any:
    steps = episode["steps"]
    seen, wanted = steps["observation"], steps["action_dict"]
    return {
        "image": seen[f"exterior_image_{np.random.randint(1, 3)}_left"],
        "wrist": seen["wrist_image_left"],
        "state": np.concatenate([seen["joint_position"], seen["gripper_position"]], 1, dtype="f4"),
        "action": np.concatenate(
            [wanted["joint_velocity"], wanted["gripper_position"]], 1, dtype="f4"
        ),
        "text": steps["language_instruction"],
    }


def opening(directory: Path, episode: Any) -> tuple[float, int]:
    """The seconds that the constructor takes, loading kernels included, and its frames."""
    make, started = tfbridge.Frames, time.perf_counter()
    frames = make(directory, episode=episode, resize=RESIZED, batch_size=256)
    return time.perf_counter() - started, frames.num_records


def index_bytes(scratch: Path) -> int:
    return sum(path.stat().st_size for path in scratch.rglob("*.tfbindex"))


def compare(small: Path, args: argparse.Namespace) -> None:
    print(f"Pixel values that differ from TensorFlow's, by 1: {differing_share(small):.5%}")
    sources = {"Frames": ours, "tf.data": tf_data}
    runs = {
        name: functools.partial(apart, rate, source, small, args.batch_size, args.seconds)
        for name, source in sources.items()
    }
    rates = interleaved(runs, args.rounds)
    for name, own in rates.items():
        print(f"{name}: {spread(own, ',.0f')} frames a second")
    print(f"Ratio: {spread(np.divide(*rates.values()).tolist())}")


def measure_memory(directories: list[Path], count: int, args: argparse.Namespace) -> None:
    for size in sorted({args.batch_size, *args.other_batch_sizes}):
        runs = {
            own.name: functools.partial(apart, footprint, ours, own, size, count * 10**number)
            for number, own in enumerate(
                directories if size == args.batch_size else directories[:1]
            )
        }
        if size == args.batch_size:
            runs["tf.data"] = functools.partial(
                apart, footprint, tf_data, directories[0], size, count
            )
        for name, peaks in interleaved(runs, min(args.rounds, 3)).items():
            print(f"Peak beyond torch, batches of {size}, {name}: {spread(peaks, ',.0f')} MB")


def measure_opening(scratch: Path, args: argparse.Namespace) -> None:
    before = index_bytes(scratch)
    robot_data.write_large_index(large := scratch / "large", scratch / "indexes", args.large_shards)
    print(f"A large index: {(index_bytes(scratch) - before) / 1e9:.1f} GB")
    for name, episode in {"as stored": None, "with an episode function": standardise}.items():
        seconds, counts = zip(*(apart(opening, large, episode) for _ in range(min(args.rounds, 3))))
        print(f"Opening {counts[0]:,} frames {name}: {spread(seconds)} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path)
    parser.add_argument("--episodes", type=int, default=200, help="a multiple of 25")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--other-batch-sizes", type=int, nargs="*", default=[128, 256])
    parser.add_argument("--large-shards", type=int, default=robot_data.DROID_SHARDS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3")
    with tempfile.TemporaryDirectory(prefix="tfbridge-frames-") as name:
        scratch, images = Path(name), robot_data.camera_images(args.images)
        os.environ["TFBRIDGE_CACHE"] = name
        directories = [scratch / f"{args.episodes * factor} episodes" for factor in (1, 10)]
        sizes = robot_data.write_episodes(directories[0], images, args.episodes)
        robot_data.write_episodes(directories[1], images, 10 * args.episodes)
        for directory in directories:
            before, seconds = index_bytes(scratch), apart(indexing_seconds, directory)
            stored = sum(path.stat().st_size for path in directory.iterdir()) / 1e6
            index = (index_bytes(scratch) - before) / 1e6
            print(
                f"{directory.name}: {stored:,.0f} MB, indexed in {seconds:.1f} s as {index:.1f} MB"
            )
        compare(directories[0], args)
        used = sizes.sum() + sizes[:, :-1].sum()  # A first frame shows its own step twice.
        read = apart(bytes_read, directories[0], args.batch_size)
        print(f"Bytes read for each byte of the images used: {read / used:.3f}")
        measure_memory(directories, sizes[..., 0].size, args)
        measure_opening(scratch, args)


if __name__ == "__main__":
    main()
