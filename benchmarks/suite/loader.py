"""Compare `Loader` with a DataLoader, and resuming late in an epoch with starting it."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from generating.images import write_image_shards
from generating.records import TOKENS, VOCABULARY
from measuring.machine import scaled, scratch_folder
from measuring.rounds import interleaved, ratios
from torch.utils.data import DataLoader

from tfbridge import FixedLen, ImageNet, Loader, RecordWriter, TFRecordShards

WARM_UP_BATCHES = 6
IMAGE_RECORDS = 4096
TIMED_IMAGE_BATCHES = 16
TOKEN_RECORDS = 65536
TIMED_TOKEN_BATCHES = 128
# The files are listed this many times, to make an epoch of over a million records.
IMAGE_REPEATS = 313
TOKEN_REPEATS = 20


def run(
    images: Path, rounds: int = 40, only: Sequence[str] = ("images", "tokens"), scale: float = 1
) -> None:
    with scratch_folder() as scratch:
        if "images" in only:
            files = write_image_shards(images, scratch / "images", scaled(IMAGE_RECORDS, scale, 8))
            measure_images(files * IMAGE_REPEATS, rounds)
        if "tokens" in only:
            measure_tokens(scratch / "tokens", rounds)


def seconds_per_batch(loader: Iterable[object], count: int) -> float:
    arrivals = [time.perf_counter() for _ in itertools.islice(loader, WARM_UP_BATCHES + count)]
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        arrivals[-1] = time.perf_counter()
    return (arrivals[-1] - arrivals[WARM_UP_BATCHES - 1]) / count


def seconds_to_resume(dataset: TFRecordShards, fraction: float, epochs: Iterator[int]) -> float:
    """Return the time to the first batch, from a state at this fraction of an epoch."""
    state = Loader(dataset).state_dict()
    state["epoch"] = next(epochs)  # A new one, because batches of images differ in cost by a tenth.
    state["position"] = int(dataset.num_records * fraction)
    started = time.perf_counter()
    loader = Loader(dataset)
    loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - started


def compare(title: str, trials: dict[str, Callable[[], float]], rounds: int) -> None:
    seconds = interleaved(trials, rounds)
    first = next(iter(seconds.values()))
    print(f"\n{title:<34}{'ms':>8}   times the first: median (quartiles)")
    for name, times in seconds.items():
        low, median, high = np.percentile(ratios(times, first), [25, 50, 75])
        milliseconds = statistics.median(times) * 1e3
        print(f"{name:<34}{milliseconds:>8.2f}   {median:.2f} ({low:.2f} to {high:.2f})")


def measure(
    title: str, dataset: TFRecordShards, loaders: dict[str, Loader], count: int, rounds: int
) -> None:
    def time_dataloader() -> float:
        dataset.set_epoch(0)
        return seconds_per_batch(DataLoader(dataset, batch_size=None), count)

    trials = {"DataLoader": time_dataloader}
    for name, loader in loaders.items():
        trials[name] = functools.partial(seconds_per_batch, loader, count)
    compare(f"{title}, a batch", trials, rounds)

    trials = {}
    for fraction in 0, 0.99:
        trial = functools.partial(seconds_to_resume, dataset, fraction, itertools.count())
        trials[f"resumed at {fraction:.0%}"] = trial
    compare(f"{title}, first of {dataset.num_records}", trials, rounds)


def measure_images(files: list[str], rounds: int) -> None:
    def open_dataset(on_device: str | None = None) -> TFRecordShards:
        recipe = ImageNet(train=True, on_device=on_device)
        return TFRecordShards(files, transform=recipe, batch_size=64, shuffle=True)

    dataset = open_dataset()
    loaders = {"Loader": Loader(dataset)}
    if torch.cuda.is_available():
        for on_device in None, "normalize":
            loader = Loader(open_dataset(on_device), device="cuda")
            loaders[f"Loader, cuda, on_device={on_device}"] = loader
    measure("images", dataset, loaders, TIMED_IMAGE_BATCHES, rounds)


def measure_tokens(path: Path, rounds: int) -> None:
    rng = np.random.default_rng(0)
    with RecordWriter(path) as writer:
        for _ in range(TOKEN_RECORDS):
            writer.write({"input_ids": rng.integers(0, VOCABULARY, TOKENS)})
    features = {"input_ids": FixedLen((TOKENS,), "int64")}
    dataset = TFRecordShards([path] * TOKEN_REPEATS, features, batch_size=1024)
    measure("tokens", dataset, {"Loader": Loader(dataset)}, TIMED_TOKEN_BATCHES, rounds)
