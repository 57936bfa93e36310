"""Compare `Loader` with the fast form, and resuming late in an epoch with starting it.

    python benchmarks/loader.py FOLDER

Each round times every contender once, in a rotating order, and ratios are taken within a round.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rounds import interleaved
from shards import write_shards
from torch.utils.data import DataLoader

from tfbridge import FixedLen, ImageNet, Loader, RecordWriter, TFRecordShards

WARM_UP_BATCHES = 6
IMAGE_RECORDS, IMAGE_BATCH, TIMED_IMAGE_BATCHES = 4096, 64, 16
TOKEN_RECORDS, TOKEN_BATCH, TOKENS, TIMED_TOKEN_BATCHES = 65536, 1024, 128, 128
# The files are listed this many times, to make an epoch of over a million records.
IMAGE_REPEATS, TOKEN_REPEATS = 313, 20


def seconds_a_batch(loader: Iterable[Any], count: int) -> float:
    times = []
    for _ in itertools.islice(loader, WARM_UP_BATCHES + count):
        times.append(time.perf_counter())
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        times[-1] = time.perf_counter()
    return (times[-1] - times[WARM_UP_BATCHES - 1]) / count


def seconds_to_first_batch(
    dataset: TFRecordShards, fraction: float, epochs: Iterator[int]
) -> float:
    # A new epoch each time, because batches of images differ in cost by a tenth.
    place = {"epoch": next(epochs), "position": int(dataset.num_records * fraction)}
    state = {**Loader(dataset).state_dict(), **place}
    started = time.perf_counter()
    loader = Loader(dataset)
    loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - started


def compare(title: str, contenders: dict[str, Callable[[], float]], rounds: int) -> None:
    names, seconds = list(contenders), interleaved(contenders, rounds)
    print(f"\n{title:<34}{'ms':>8}   times the first: median (quartiles)")
    for name, own in seconds.items():
        low, median, high = np.percentile(np.divide(own, seconds[names[0]]), [25, 50, 75])
        spread = f"{median:.2f} ({low:.2f} to {high:.2f})"
        print(f"{name:<34}{statistics.median(own) * 1e3:>8.2f}   {spread}", flush=True)


def measure(title: str, dataset: TFRecordShards, others: dict, count: int, rounds: int) -> None:
    def fast_form() -> float:
        dataset.set_epoch(0)
        return seconds_a_batch(DataLoader(dataset, batch_size=None), count)

    loaders = {"Loader": Loader(dataset), **others}
    timers = {name: functools.partial(seconds_a_batch, own, count) for name, own in loaders.items()}
    compare(f"{title}, a batch", {"DataLoader, fast form": fast_form, **timers}, rounds)
    starts = {
        f"resumed at {fraction:.0%}": functools.partial(
            seconds_to_first_batch, dataset, fraction, itertools.count()
        )
        for fraction in (0, 0.99)
    }
    compare(f"{title}, first of {dataset.num_records}", starts, rounds)


def measure_images(folder: Path, scratch: str, rounds: int) -> None:
    files = write_shards(folder, Path(scratch, "train"), IMAGE_RECORDS) * IMAGE_REPEATS

    def dataset(on_device: str | None = None) -> TFRecordShards:
        recipe = ImageNet(train=True, on_device=on_device)
        return TFRecordShards(
            files, transform=recipe, batch_size=IMAGE_BATCH, shuffle=True, index_dir=scratch
        )

    on_gpu = {
        f"Loader, cuda, on_device={part}": Loader(dataset(part), device="cuda")
        for part in ((None, "normalize", "decode") if torch.cuda.is_available() else ())
    }
    measure("images", dataset(), on_gpu, TIMED_IMAGE_BATCHES, rounds)


def measure_tokens(scratch: str, rounds: int) -> None:
    path, rng = Path(scratch, "tokens"), np.random.default_rng(0)
    with RecordWriter(path) as writer:
        for _ in range(TOKEN_RECORDS):
            writer.write({"input_ids": rng.integers(0, 50257, TOKENS)})
    features = {"input_ids": FixedLen((TOKENS,), "int64")}
    dataset = TFRecordShards(
        [path] * TOKEN_REPEATS, features, batch_size=TOKEN_BATCH, index_dir=scratch
    )
    measure("tokens", dataset, {}, TIMED_TOKEN_BATCHES, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="JPEGs, searched recursively")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        measure_images(args.folder, scratch, args.rounds)
        measure_tokens(scratch, args.rounds)


if __name__ == "__main__":
    main()
