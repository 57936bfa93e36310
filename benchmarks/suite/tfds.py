"""Compare `TFDSDataset` with `tfds.load` on a CIFAR-sized dataset, and time its cached epochs.

Contenders take turns, each in fresh processes: one rank, and then two at once.
"""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring.machine import scaled, scratch_folder
from measuring.processes import in_lockstep, in_new_process
from measuring.rounds import interleaved, ratios, spread
from PIL import Image

NAME = "small_images"
COUNT = 50_000
SIDE = 32
NUM_CLASSES = 10
SHUFFLE_BUFFER = 10_000
TIMED_EPOCHS = 3

Epochs = Callable[[int], Iterable[tuple]]  # Gives the items of the epoch of this number.
Opener = Callable[[Path, int, int, "int | None"], Epochs]


class Workload(NamedTuple):
    ranks: int
    batch_size: int | None


class Result(NamedTuple):
    """Images a second over all ranks, and the sum of an epoch's pixels."""

    first_epoch: float
    later_epochs: float
    checksum: int


WORKLOADS = {
    "batched": Workload(1, 128),
    "batched-two-ranks": Workload(2, 128),
    "unbatched": Workload(1, None),
    "unbatched-two-ranks": Workload(2, None),
}


def run(rounds: int = 5, only: Sequence[str] = tuple(WORKLOADS), scale: float = 1) -> None:
    count = scaled(COUNT, scale, 2)
    with scratch_folder() as scratch:
        in_new_process(prepare_dataset, scratch, count)
        for name in only:
            compare(scratch, count, WORKLOADS[name], rounds)


def generate_examples(count: int) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield images of smooth colours and some noise, which like CIFAR-10's PNGs take 2.3 KB."""
    rng = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
        smooth = np.array(coarse.resize((SIDE, SIDE), Image.BICUBIC), int)
        image = (smooth + rng.integers(-4, 5, smooth.shape)).clip(0, 255).astype(np.uint8)
        yield number, {"id": f"train_{number:05d}", "image": image, "label": number % NUM_CLASSES}


def prepare_dataset(root: Path, count: int) -> None:
    from offline_tfds import tfds

    class SmallImages(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> tfds.core.DatasetInfo:
            features = {
                "id": tfds.features.Text(),
                "image": tfds.features.Image(shape=(SIDE, SIDE, 3)),
                "label": tfds.features.ClassLabel(num_classes=NUM_CLASSES),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
            )

        def _split_generators(self, _: object) -> dict[str, Iterator]:
            return {"train": self._generate_examples()}

        def _generate_examples(self) -> Iterator:
            return generate_examples(count)

    tfds.disable_progress_bar()
    SmallImages(data_dir=root, file_format="tfrecord").download_and_prepare()


def open_with_tfbridge(root: Path, rank: int, ranks: int, batch_size: int | None) -> Epochs:
    from tfbridge import TFDSDataset

    dataset = TFDSDataset(NAME, root, "train", batch_size=batch_size, rank=rank, world_size=ranks)

    def epoch(number: int) -> TFDSDataset:
        dataset.set_epoch(number)
        return dataset

    return epoch


def open_with_tfds(root: Path, rank: int, ranks: int, batch_size: int | None) -> Epochs:
    import tensorflow as tf
    from offline_tfds import tfds

    split = tfds.even_splits("train", ranks)[rank]
    dataset = tfds.load(NAME, split=split, data_dir=root, as_supervised=True, download=False)
    dataset = dataset.shuffle(SHUFFLE_BUFFER)
    if batch_size:
        dataset = dataset.batch(batch_size)
    dataset = dataset.prefetch(tf.data.AUTOTUNE)
    return lambda _: dataset.as_numpy_iterator()


def run_rank(
    rank: int, ranks: int, opener: Opener, root: Path, batch_size: int | None
) -> Iterator[float | None]:
    """Yield on opening, then each epoch's seconds, and last the sum of an epoch's pixels."""
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks), WORLD_SIZE=str(ranks))
    epoch = opener(root, rank, ranks, batch_size)
    yield None
    for number in range(TIMED_EPOCHS):
        started = time.perf_counter()
        for _ in epoch(number):
            ended = time.perf_counter()  # tf.data can idle on its way out.
        yield ended - started
    yield sum(int(np.asarray(image).sum(dtype=np.int64)) for image, _ in epoch(TIMED_EPOCHS))


def measure(opener: Opener, root: Path, count: int, work: Workload) -> Result:
    _, *epochs, checksums = in_lockstep(run_rank, work.ranks, opener, root, work.batch_size)
    first, *later = [max(seconds_by_rank) for seconds_by_rank in epochs]
    return Result(count / first, count / statistics.mean(later), sum(checksums))


def compare(root: Path, count: int, work: Workload, rounds: int) -> None:
    trials = {
        "tfbridge": functools.partial(measure, open_with_tfbridge, root, count, work),
        "tfds.load": functools.partial(measure, open_with_tfds, root, count, work),
    }
    results = interleaved(trials, rounds)
    first, cached, checksums = zip(*results["tfbridge"])
    peer_first, peer_later, peer_checksums = zip(*results["tfds.load"])
    if checksums != peer_checksums:
        raise SystemExit(f"the pixels differ: {checksums} against {peer_checksums}")
    median = statistics.median
    print(f"{work.ranks} rank(s), batch size {work.batch_size}, in images/s")
    print(f"  tfbridge: first epoch {median(first):,.0f}; cached {median(cached):,.0f}")
    print(f"  tfds.load: first epoch {median(peer_first):,.0f}; later {median(peer_later):,.0f}")
    print(f"  first epoch, times tfds.load: {spread(ratios(first, peer_first))}")
    print(f"  cached epochs, times the first: {spread(ratios(cached, first))}")
