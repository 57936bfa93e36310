"""Compare `Frames` with a tf.data pipeline of the same pixels; measure its memory, reads and start.

Each frame has two cameras of 256 pixels in a window of 2, resized to 224, and a chunk of 4 actions.
Every figure comes from a fresh process.
"""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from generating import robots
from generating.robots import ACTION_SIZE, HISTORY, IMAGE_KEYS, RESIZED, SIDE, WINDOWS
from measuring.batches import Batch, Batches, records_per_second
from measuring.machine import peak_resident_mb, read_counter, resident_mb, scaled, scratch_folder
from measuring.processes import in_new_process
from measuring.rounds import interleaved, ratios, spread

import tfbridge

EPISODES = 200
SHUFFLE_BUFFER = 1000
WARM_UP_SECONDS = 2  # tf.data's autotuner needs it.
CHECKED_FRAMES = 96
MAX_DIFFERING_SHARE = 0.001
LARGER_BATCH_SIZES = (128, 256)
MAX_SLOW_ROUNDS = 3  # Of memory and of opening.

Source = Callable[[Path, int, bool], Batches]


def run(
    images: Path,
    rounds: int = 5,
    seconds: float = 10,
    only: Sequence[str] = ("speed", "reads", "memory", "opening"),
    scale: float = 1,
    batch_size: int = 64,
) -> None:
    episodes = scaled(EPISODES, scale, robots.EPISODES_PER_SHARD)
    slow_rounds = min(rounds, MAX_SLOW_ROUNDS)
    jpegs = robots.camera_images(images)
    with scratch_folder() as scratch:
        directory = scratch / "episodes"
        image_sizes = write_and_index(directory, jpegs, episodes)
        if "speed" in only:
            measure_speed(directory, batch_size, rounds, seconds)
        if "reads" in only:
            # A step is read for its own frame and the next. A first frame reads its step once.
            used = image_sizes.sum() + image_sizes[:, :-1].sum()
            read = in_new_process(count_bytes_read, directory, batch_size)
            print(f"Bytes read for each byte of the images used: {read / used:.3f}")
        if "memory" in only:
            tenfold = scratch / "tenfold"
            write_and_index(tenfold, jpegs, 10 * episodes)
            measure_memory(directory, tenfold, episodes * robots.STEPS, batch_size, slow_rounds)
        if "opening" in only:
            measure_opening(scratch, slow_rounds, scale)


def open_frames(directory: Path, batch_size: int, shuffle: bool) -> tfbridge.Frames:
    return tfbridge.Frames(
        directory, windows=WINDOWS, resize=RESIZED, batch_size=batch_size, shuffle=shuffle
    )


def with_frames(directory: Path, batch_size: int, shuffle: bool) -> Batches:
    loader = tfbridge.Loader(open_frames(directory, batch_size, shuffle))
    while True:
        yield from loader


def with_tf_data(directory: Path, batch_size: int, shuffle: bool) -> Batches:
    """Load as Octo does: windows of encoded images are shuffled, and then decoded in parallel."""
    import tensorflow as tf

    per_step = functools.partial(tf.io.FixedLenSequenceFeature, allow_missing=True)
    specs = {}
    for key in *IMAGE_KEYS, "language_instruction":
        specs[f"steps/{key}"] = per_step((), tf.string)
    for key in "action", "observation/state":
        specs[f"steps/{key}"] = per_step((ACTION_SIZE,), tf.float32)

    def cut_windows(record: tf.Tensor) -> Batch:
        parsed = tf.io.parse_single_example(record, specs)
        steps = {key.removeprefix("steps/"): values for key, values in parsed.items()}
        length = tf.shape(steps["action"])[0]
        for key, offsets in WINDOWS.items():
            wanted = tf.range(length)[:, None] + offsets
            rows = tf.clip_by_value(wanted, 0, length - 1)
            steps[key] = tf.gather(steps[key], rows)
            steps[f"{key}_is_pad"] = rows != wanted
        return steps

    def decode_image(encoded: tf.Tensor) -> tf.Tensor:
        image = tf.ensure_shape(tf.io.decode_jpeg(encoded, 3), (SIDE, SIDE, 3))
        image = tf.image.resize(image, (RESIZED, RESIZED), "lanczos3", antialias=True)
        return tf.cast(tf.clip_by_value(tf.round(image), 0, 255), tf.uint8)

    def decode_frame(frame: Batch) -> Batch:
        decoded = dict(frame)
        for key in IMAGE_KEYS:
            decoded[key] = tf.stack([decode_image(frame[key][i]) for i in range(len(HISTORY))])
        return decoded

    autotune = tf.data.AUTOTUNE
    paths = sorted(map(str, directory.glob("*.tfrecord-*")))
    episodes = tf.data.TFRecordDataset(paths, num_parallel_reads=autotune if shuffle else None)
    frames = episodes.repeat().map(cut_windows, autotune).unbatch()
    if shuffle:
        frames = frames.shuffle(SHUFFLE_BUFFER)
    batches = frames.map(decode_frame, autotune, deterministic=not shuffle).batch(batch_size)
    return batches.prefetch(autotune).as_numpy_iterator()


def read_first_frames(source: Source, directory: Path) -> dict[str, np.ndarray]:
    batch = next(source(directory, CHECKED_FRAMES, False))
    return {key: np.asarray(values) for key, values in batch.items()}


def differing_share(directory: Path) -> float:
    """Return the share of pixel values that are off by one. Exit on any other difference."""
    ours = in_new_process(read_first_frames, with_frames, directory)
    theirs = in_new_process(read_first_frames, with_tf_data, directory)
    gaps = np.abs([ours[key].astype(int) - theirs[key] for key in IMAGE_KEYS])
    is_same = all((ours[key] == theirs[key]).all() for key in theirs if key not in IMAGE_KEYS)
    if not is_same or gaps.max() > 1 or gaps.mean() >= MAX_DIFFERING_SHARE:
        raise SystemExit("the two pipelines give different frames")
    return float(gaps.mean())


def time_source(source: Source, directory: Path, batch_size: int, seconds: float) -> float:
    return records_per_second(source(directory, batch_size, True), seconds, WARM_UP_SECONDS)


def measure_speed(directory: Path, batch_size: int, rounds: int, seconds: float) -> None:
    print(f"Pixel values that differ from TensorFlow's, by 1: {differing_share(directory):.5%}")
    trials = {
        name: functools.partial(in_new_process, time_source, source, directory, batch_size, seconds)
        for name, source in {"Frames": with_frames, "tf.data": with_tf_data}.items()
    }
    rates = interleaved(trials, rounds)
    for name, values in rates.items():
        print(f"{name}: {spread(values, ',.0f')} frames a second")
    print(f"Ratio: {spread(ratios(rates['Frames'], rates['tf.data']))}")


def count_bytes_read(directory: Path, batch_size: int) -> int:
    """Return what a shuffled epoch asks the system for, the index included."""
    frames = open_frames(directory, batch_size, shuffle=True)
    before = read_counter("io", "rchar")
    for _ in frames:
        pass
    return read_counter("io", "rchar") - before


def time_indexing(directory: Path) -> float:
    started = time.perf_counter()
    tfbridge.build_indexes(directory, frames=True)
    return time.perf_counter() - started


def count_index_bytes(scratch: Path) -> int:
    return sum(path.stat().st_size for path in scratch.rglob("*.tfbindex"))


def write_and_index(directory: Path, jpegs: list[bytes], episodes: int) -> np.ndarray:
    """Write a dataset, print what indexing it takes, and return its images' sizes."""
    image_sizes = robots.write_episodes(directory, jpegs, episodes)
    stored_mb = sum(path.stat().st_size for path in directory.iterdir()) / 1e6
    before = count_index_bytes(directory.parent)
    seconds = in_new_process(time_indexing, directory)
    index_mb = (count_index_bytes(directory.parent) - before) / 1e6
    print(
        f"{episodes} episodes: {stored_mb:,.0f} MB, indexed in {seconds:.1f} s as {index_mb:.1f} MB"
    )
    return image_sizes


def peak_mb(source: Source, directory: Path, batch_size: int, num_frames: int) -> float:
    """Return the peak of resident memory beyond importing torch, over so many frames."""
    import torch  # noqa: F401

    before = resident_mb()
    for _ in itertools.islice(source(directory, batch_size, True), num_frames // batch_size):
        pass
    return peak_resident_mb() - before


def measure_memory(
    directory: Path, tenfold: Path, num_frames: int, batch_size: int, rounds: int
) -> None:
    def trial(source: Source, path: Path, size: int, count: int) -> Callable[[], float]:
        return functools.partial(in_new_process, peak_mb, source, path, size, count)

    trials = {
        "Frames": trial(with_frames, directory, batch_size, num_frames),
        "ten times the episodes": trial(with_frames, tenfold, batch_size, 10 * num_frames),
        "tf.data": trial(with_tf_data, directory, batch_size, num_frames),
    }
    for size in LARGER_BATCH_SIZES:
        trials[f"batches of {size}"] = trial(with_frames, directory, size, num_frames)
    for name, peaks in interleaved(trials, rounds).items():
        print(f"Peak beyond torch, {name}: {spread(peaks, ',.0f')} MB")


def standardise(episode: dict[str, Any]) -> dict[str, object]:
    """Pick a camera and join columns, as a user's `episode` function for DROID would."""
    steps = episode["steps"]
    observation = steps["observation"]
    action = steps["action_dict"]
    state_parts = [observation["joint_position"], observation["gripper_position"]]
    action_parts = [action["joint_velocity"], action["gripper_position"]]
    return {
        "image": observation[f"exterior_image_{np.random.randint(1, 3)}_left"],
        "wrist": observation["wrist_image_left"],
        "state": np.concatenate(state_parts, axis=1, dtype=np.float32),
        "action": np.concatenate(action_parts, axis=1, dtype=np.float32),
        "text": steps["language_instruction"],
    }


def time_opening(directory: Path, index_dir: Path, episode: Callable | None) -> tuple[float, int]:
    """Return the seconds that the constructor takes, loading kernels included, and its frames."""
    from tfbridge import Frames  # This imports torch, which is not timed.

    started = time.perf_counter()
    frames = Frames(directory, episode=episode, resize=RESIZED, batch_size=256, index_dir=index_dir)
    return time.perf_counter() - started, frames.num_records


def measure_opening(scratch: Path, rounds: int, scale: float) -> None:
    from generating import droid_index

    directory = scratch / "droid"
    index_dir = scratch / "droid-indexes"
    droid_index.write_droid_index(directory, index_dir, scaled(droid_index.NUM_SHARDS, scale))
    print(f"A large index: {count_index_bytes(index_dir) / 1e9:.1f} GB")
    for name, episode in {"as stored": None, "with an episode function": standardise}.items():
        results = [
            in_new_process(time_opening, directory, index_dir, episode) for _ in range(rounds)
        ]
        seconds, counts = zip(*results)
        print(f"Opening {counts[0]:,} frames {name}: {spread(seconds)} s")
