"""Compare `TFDSDataset` with `tfds.load` on a CIFAR-sized dataset, and time its cached epochs.

    python benchmarks/small_images.py

Contenders take turns, each in fresh processes: one rank, and then two at once.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

COUNT, SIDE, NAME = 50_000, 32, "small_images"


def prepare(root: str) -> None:
    from offline_tfds import tfds

    class SmallImages(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> Any:
            image, label = tfds.features.Image(shape=(SIDE, SIDE, 3)), tfds.features.ClassLabel
            features = {"id": tfds.features.Text(), "image": image, "label": label(num_classes=10)}
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "label"),
            )

        def _split_generators(self, _: Any) -> dict[str, Any]:
            return {"train": self._generate_examples()}

        def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
            """Smooth colours and some noise, which like CIFAR-10's PNGs take about 2.3 KB."""
            rng = np.random.default_rng(0)
            for n in range(COUNT):
                coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
                smooth = np.array(coarse.resize((SIDE, SIDE), Image.BICUBIC), int)
                image = (smooth + rng.integers(-4, 5, smooth.shape)).clip(0, 255).astype(np.uint8)
                yield n, {"id": f"train_{n:05d}", "image": image, "label": n % 10}

    tfds.disable_progress_bar()
    SmallImages(data_dir=root, file_format="tfrecord").download_and_prepare()


def tfbridge_epochs(root: str, rank: int, ranks: int, batch: int | None) -> Callable[[int], Any]:
    from tfbridge import TFDSDataset

    dataset = TFDSDataset(NAME, root, "train", batch_size=batch, rank=rank, world_size=ranks)

    def epoch(number: int) -> Iterable[Any]:
        dataset.set_epoch(number)
        return dataset

    return epoch


def tfds_epochs(root: str, rank: int, ranks: int, batch: int | None) -> Callable[[int], Any]:
    from offline_tfds import tfds

    split = tfds.even_splits("train", ranks)[rank]
    dataset = tfds.load(NAME, split=split, data_dir=root, as_supervised=True, download=False)
    dataset = dataset.shuffle(10_000)
    dataset = (dataset.batch(batch) if batch else dataset).prefetch(-1)
    return lambda _: dataset.as_numpy_iterator()


def one_rank(contender: Any, arguments: tuple[Any, ...], barrier: Any, results: Any) -> None:
    os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"] = str(arguments[2])
    epoch, seconds = contender(*arguments), []
    for number in range(3):
        barrier.wait()
        started = time.perf_counter()
        for _ in epoch(number):
            ended = time.perf_counter()  # tf.data can idle on its way out.
        seconds.append(ended - started)
    barrier.wait()
    checksum = sum(int(np.asarray(image).sum(dtype=np.int64)) for image, _ in epoch(3))
    results.put((seconds, checksum))


def measure(contender: Any, root: str, ranks: int, batch: int | None) -> tuple[float, float, int]:
    """Images a second over all ranks in the first epoch and in later ones, and all pixels' sum."""
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(ranks, timeout=300), context.Queue()
    processes = [
        context.Process(
            target=one_rank, args=(contender, (root, r, ranks, batch), barrier, results)
        )
        for r in range(ranks)
    ]
    for process in processes:
        process.start()
    seconds, checksums = zip(*(results.get(timeout=600) for _ in processes))
    for process in processes:
        process.join()
    first, *later = np.max(seconds, axis=0)
    return COUNT / first, COUNT / np.mean(later), sum(checksums)


def spread(ratios: Any) -> str:
    return f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(root: str, ranks: int, batch: int | None, rounds: int) -> None:
    rows = []
    for number in range(rounds):
        order = (tfbridge_epochs, tfds_epochs)[:: -1 if number % 2 else 1]
        found = {contender: measure(contender, root, ranks, batch) for contender in order}
        ours, theirs = found[tfbridge_epochs], found[tfds_epochs]
        if ours[2] != theirs[2]:
            raise SystemExit(f"the pixels differ: {ours[2]} against {theirs[2]}")
        rows.append((*ours[:2], *theirs[:2]))
    first, cached, their_first, _ = columns = np.array(rows).T
    rates = (f"{statistics.median(column):,.0f}" for column in columns)
    print(
        f"{ranks} rank(s), batch size {batch}: images/s",
        json.dumps(dict(zip(("first", "cached", "tfds first", "tfds later"), rates))),
        f"\n  first epoch, times tfds.load: {spread(first / their_first)}",
        f"\n  cached epochs, times the first: {spread(cached / first)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data-dir", help="keeps the dataset between runs")
    options = parser.parse_args()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        root = options.data_dir or scratch
        preparing = multiprocessing.get_context("spawn").Process(target=prepare, args=(root,))
        preparing.start()
        preparing.join()
        for batch in 128, None:
            for ranks in 1, 2:
                compare(root, ranks, batch, options.rounds)


if __name__ == "__main__":
    main()
