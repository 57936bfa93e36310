"""Measure how loading scales over cores, and how long a ResNet-50 on a GPU waits for its data.

    python benchmarks/gpu.py FOLDER_OF_JPEGS

Each round times every contender once, in a rotating order, and ratios are taken within a round.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torchvision
from rounds import Figures, interleaved, spread
from shards import write_shards
from torch.utils.data import DataLoader
from transforms import named
from workloads import cores

from tfbridge import ImageNet, Images, Loader, TFRecordShards

RECORDS, REPEATS = 8192, 40  # The files are listed many times, so that no trial ends an epoch.
BATCH = 256
WARM_UP_SECONDS = 1.0


def images_a_second(batches: Iterable[Any], use: Callable[[Any], Any], seconds: float) -> float:
    def run_for(seconds: float) -> float:
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            use(batch := next(stream))
            count += len(batch[1])
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return count / (time.perf_counter() - started)

    if isinstance(batches, DataLoader):
        batches.dataset.set_epoch(0)  # Every trial gets the same batches, as from a Loader.
    stream = iter(batches)
    use(next(stream))
    run_for(WARM_UP_SECONDS)
    return run_for(seconds)


def show(title: str, rates: Figures, figure: Callable[[float], float], style: str) -> None:
    """Print each contender's rate, and `figure` of its ratio to the first one's."""
    print(f"\n{title}")
    for name, own in rates.items():
        figures = [figure(mine / first) for mine, first in zip(own, next(iter(rates.values())))]
        print(f"  {name:<34}{statistics.median(own):>8,.0f}  {spread(figures, style)}", flush=True)


def training_set(files: list[str], threads: int | None = None, **options: Any) -> TFRecordShards:
    recipe = ImageNet(train=True, **options)
    return TFRecordShards(
        files, transform=recipe, batch_size=BATCH, shuffle=True, num_threads=threads
    )


def measure_scaling(files: list[str], rounds: int, seconds: float) -> None:
    counts = sorted({2**power for power in range(cores().bit_length())} | {cores()})
    contenders = {
        f"{count} thread(s)": functools.partial(
            images_a_second, Loader(training_set(files, count)), len, seconds
        )
        for count in counts
    }
    show("images/s, and times one thread", interleaved(contenders, rounds), float, ".2f")


def resnet_step() -> Callable[[Any], None]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(batch: Any) -> None:
        images, labels = (part.to("cuda", non_blocking=True) for part in batch)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def measure_waiting(files: list[str], rounds: int, seconds: float) -> None:
    dataset = functools.partial(training_set, files, channels_last=True)

    def augmented(part: str | None) -> TFRecordShards:
        recipe = Images(named("rand-augment"), channels_last=True, on_device=part)
        return TFRecordShards(files, transform=recipe, batch_size=BATCH, shuffle=True)

    loaders: dict[str, Iterable[Any]] = {
        "DataLoader, pin_memory": DataLoader(dataset(), batch_size=None, pin_memory=True),
        **{
            f"Loader, on_device={part}": Loader(dataset(on_device=part), device="cuda")
            for part in (None, "normalize", "decode")
        },
        **{
            f"RandAugment, on_device={part}": Loader(augmented(part), device="cuda")
            for part in (None, "normalize")
        },
    }
    with contextlib.closing(iter(loaders["Loader, on_device=None"])) as batches:
        resident = itertools.repeat(next(batches))

    def timed(sources: dict[str, Iterable[Any]], use: Callable[[Any], Any]) -> Figures:
        trial = functools.partial(images_a_second, use=use, seconds=seconds)
        return interleaved({k: functools.partial(trial, own) for k, own in sources.items()}, rounds)

    to_gpu = timed(loaders, lambda batch: batch[0].to("cuda", non_blocking=True))
    show("images/s onto an idle GPU, and times the first", to_gpu, float, ".2f")
    training = timed({"one batch kept on the GPU": resident, **loaders}, resnet_step())
    show("ResNet-50 images/s, and the share of time lost", training, lambda r: 1 - r, ".1%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="JPEGs, searched recursively")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="timed, in each trial")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        os.environ["TFBRIDGE_CACHE"] = scratch
        files = write_shards(args.folder, Path(scratch, "train"), RECORDS) * REPEATS
        measure_scaling(files, args.rounds, args.seconds)
        if torch.cuda.is_available():
            print(f"\n{torch.cuda.get_device_name()}, {cores()} cores")
            measure_waiting(files, args.rounds, args.seconds)
        else:
            print("\nThere is no GPU, so no model was trained.")


if __name__ == "__main__":
    main()
