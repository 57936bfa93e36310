"""Measure how loading scales over cores, and how long a ResNet-50 on a GPU waits for its data.

    python benchmarks/gpu.py [FOLDER_OF_JPEGS]

Without a folder, it makes JPEGs that take about as long to decode as ImageNet's.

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
from photographs import write_photographs
from rounds import Figures, interleaved, spread
from shards import write_shards
from torch.utils.data import DataLoader
from torchvision import transforms as t
from transforms import MEAN, STD
from workloads import cores

from tfbridge import ImageNet, Images, Loader, TFBridgeError, TFRecordShards

REPEATS = 40  # The files are listed many times, so that no trial ends an epoch.
PHOTOGRAPHS = 200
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
    run_for(min(WARM_UP_SECONDS, seconds))
    return run_for(seconds)


def show(title: str, rates: Figures, figure: Callable[[float], float], style: str) -> None:
    """Print each contender's rate, and `figure` of its ratio to the first one's."""
    print(f"\n{title}")
    for name, own in rates.items():
        figures = [figure(mine / first) for mine, first in zip(own, next(iter(rates.values())))]
        print(f"  {name:<34}{statistics.median(own):>8,.0f}  {spread(figures, style)}", flush=True)


def training_set(
    files: list[str], recipe: Any, args: argparse.Namespace, threads: int | None = None
) -> TFRecordShards:
    return TFRecordShards(
        files, transform=recipe, batch_size=args.batch_size, shuffle=True, num_threads=threads
    )


def timed(
    sources: dict[str, Iterable[Any]], use: Callable[[Any], Any], args: argparse.Namespace
) -> Figures:
    trial = functools.partial(images_a_second, use=use, seconds=args.seconds)
    trials = {name: functools.partial(trial, own) for name, own in sources.items()}
    return interleaved(trials, args.rounds)


def measure_scaling(files: list[str], args: argparse.Namespace) -> None:
    counts = sorted({2**power for power in range(cores().bit_length())} | {cores()})
    recipe = ImageNet(train=True, size=args.size)
    loaders = {f"{n} thread(s)": Loader(training_set(files, recipe, args, n)) for n in counts}
    show("images/s, and times one thread", timed(loaders, len, args), float, ".2f")


def resnet_step(device: str) -> Callable[[Any], None]:
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(batch: Any) -> None:
        images, labels = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def rand_augment(size: int) -> t.Compose:
    crop = t.RandomResizedCrop(size, interpolation=t.InterpolationMode.BICUBIC)
    floats = t.ToTensor(), t.Normalize(MEAN, STD), t.RandomErasing(0.25, value="random")
    return t.Compose([crop, t.RandomHorizontalFlip(), t.RandAugment(), *floats])


def contenders(files: list[str], args: argparse.Namespace) -> dict[str, Iterable[Any]]:
    plain = functools.partial(ImageNet, train=True, size=args.size, channels_last=True)
    augmented = functools.partial(Images, rand_augment(args.size), channels_last=True)
    pinning = DataLoader(training_set(files, plain(), args), None, pin_memory=args.device == "cuda")
    loaders: dict[str, Iterable[Any]] = {"DataLoader, pin_memory": pinning}
    ways = [("Loader", plain, part) for part in (None, "normalize", "decode")]
    ways += [("RandAugment", augmented, part) for part in (None, "normalize")]
    for title, recipe, part in ways:
        name = f"{title}, on_device={part}"
        try:
            dataset = training_set(files, recipe(on_device=part), args)
            loaders[name] = Loader(dataset, device=args.device)
        except TFBridgeError as error:
            if part != "decode":
                raise
            print(f"{name} is left out: {error}")
    return loaders


def measure_waiting(files: list[str], args: argparse.Namespace) -> None:
    loaders, place = contenders(files, args), "GPU" if args.device == "cuda" else "CPU"
    with contextlib.closing(iter(loaders["Loader, on_device=None"])) as batches:
        resident = {f"one batch kept on the {place}": itertools.repeat(next(batches))}
    training = timed({**resident, **loaders}, resnet_step(args.device), args)
    title = "ResNet-50 images/s, and the share of time that it waits for data"
    show(title, training, lambda ratio: 1 - ratio, ".1%")
    idle = timed(loaders, lambda batch: batch[0].to(args.device, non_blocking=True), args)
    show(f"images/s onto an idle {place}, and times the first", idle, float, ".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", help="JPEGs, searched recursively")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="timed, in each trial")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="of the model")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--size", type=int, default=224, help="the side of the model's images")
    parser.add_argument("--records", type=int, default=8192, help="written to a temporary folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        os.environ["TFBRIDGE_CACHE"] = scratch
        count = min(PHOTOGRAPHS, args.records)
        folder = args.folder or write_photographs(Path(scratch, "photographs"), count)
        files = write_shards(folder, Path(scratch, "train"), args.records) * REPEATS
        print(f"{cores()} cores, batches of {args.batch_size}, {args.folder or 'generated JPEGs'}")
        measure_scaling(files, args)
        if args.device == "cpu" or torch.cuda.is_available():
            print(f"\n{torch.cuda.get_device_name() if args.device == 'cuda' else 'On the CPU'}")
            measure_waiting(files, args)
        else:
            print("\nThere is no GPU, so no model was trained.")


if __name__ == "__main__":
    main()
