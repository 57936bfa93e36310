"""Measure how loading scales over cores, and how much time a model on a GPU loses to it.

Without --images, it makes JPEGs that take about as long to decode as ImageNet's. `make test-gpu`
runs it, so it may import only the packages that tests/check_gpu.py names.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
from baselines.transforms import MEAN, STD
from generating.images import write_image_shards
from generating.photographs import write_photographs
from measuring.machine import count_cores, scaled, scratch_folder
from measuring.rounds import Figures, interleaved, ratios, spread
from torch.utils.data import DataLoader
from torchvision import transforms

from tfbridge import ImageNet, Images, Loader, TFRecordShards

RECORDS = 8192
REPEATS = 40  # The files are listed many times, so that no trial ends an epoch.
PHOTOGRAPHS = 200
WARM_UP_SECONDS = 1.0
MODELS = {"resnet-50": torchvision.models.resnet50, "resnet-18": torchvision.models.resnet18}

Batch = Sequence[torch.Tensor]  # Images and labels.
Step = Callable[[Batch], object]


@dataclass(frozen=True)
class Setup:
    files: list[str]
    rounds: int
    seconds: float
    device: str
    batch_size: int
    size: int

    def open(self, recipe: ImageNet | Images, num_threads: int | None = None) -> TFRecordShards:
        return TFRecordShards(
            self.files,
            transform=recipe,
            batch_size=self.batch_size,
            shuffle=True,
            num_threads=num_threads,
        )

    def measure(self, loaders: dict[str, Iterable[Batch]], step: Step) -> Figures:
        """Return each loader's images a second, when `step` is called on each batch."""
        trials = {
            name: functools.partial(images_per_second, loader, step, self.seconds)
            for name, loader in loaders.items()
        }
        return interleaved(trials, self.rounds)


def run(
    images: Path | None = None,
    rounds: int = 5,
    seconds: float = 2,
    only: Sequence[str] = ("threads", "idle", *MODELS),
    scale: float = 1,
    device: str = "cuda",
    batch_size: int = 256,
    size: int = 224,
) -> None:
    count = scaled(RECORDS, scale, 8)
    print(f"{count_cores()} cores, batches of {batch_size}, {images or 'generated JPEGs'}")
    with scratch_folder() as scratch:
        if images is None:
            images = write_photographs(scratch / "photographs", min(PHOTOGRAPHS, count))
        files = write_image_shards(images, scratch / "shards", count)
        setup = Setup(files * REPEATS, rounds, seconds, device, batch_size, size)
        if "threads" in only:
            measure_threads(setup)
        if set(only) == {"threads"}:
            return
        if device == "cpu":
            print("\nOn the CPU")
            measure_waiting(setup, "CPU", only)
        elif torch.cuda.is_available():
            print(f"\n{torch.cuda.get_device_name()}")
            measure_waiting(setup, "GPU", only)
        else:
            print("\nThere is no GPU, so no model was trained.")


def images_per_second(loader: Iterable[Batch], step: Step, seconds: float) -> float:
    if isinstance(loader, DataLoader):
        loader.dataset.set_epoch(0)  # Every trial gets the same batches, as from a Loader.
    batches = iter(loader)
    step(next(batches))
    step_for(batches, step, min(WARM_UP_SECONDS, seconds))
    return step_for(batches, step, seconds)


def step_for(batches: Iterator[Batch], step: Step, seconds: float) -> float:
    count = 0
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        batch = next(batches)
        step(batch)
        count += len(batch[0])
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return count / (time.perf_counter() - started)


def show(title: str, rates: Figures, as_time_lost: bool = False) -> None:
    """Print each contender's rate, and its ratio to the first one's or the share that it loses."""
    print(f"\n{title}")
    first = next(iter(rates.values()))
    for name, values in rates.items():
        relative = ratios(values, first)
        if as_time_lost:
            comparison = spread([1 - ratio for ratio in relative], ".1%")
        else:
            comparison = spread(relative)
        print(f"  {name:<34}{statistics.median(values):>8,.0f}  {comparison}")


def measure_threads(setup: Setup) -> None:
    cores = count_cores()
    powers_of_two = {2**power for power in range(cores.bit_length())}
    recipe = ImageNet(train=True, size=setup.size)
    loaders = {
        f"{threads} thread(s)": Loader(setup.open(recipe, threads))
        for threads in sorted(powers_of_two | {cores})
    }
    show("images/s, and times one thread", setup.measure(loaders, lambda batch: None))


def make_resnet_step(name: str, device: str) -> Step:
    torch.backends.cudnn.benchmark = True
    model = MODELS[name]().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(batch: Batch) -> None:
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def make_crop_and_flip(size: int) -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )


def make_rand_augment(size: int) -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, interpolation=transforms.InterpolationMode.BICUBIC),
            transforms.RandomHorizontalFlip(),
            transforms.RandAugment(),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
            transforms.RandomErasing(0.25, value="random"),
        ]
    )


def open_loaders(setup: Setup) -> dict[str, Iterable[Batch]]:
    """Return the loaders. All give the memory format that the models have."""
    images = functools.partial(Images, channels_last=True)
    imagenet = functools.partial(ImageNet, train=True, size=setup.size, channels_last=True)
    recipes = {
        "Images": images(make_crop_and_flip(setup.size)),
        "Images, RandAugment": images(make_rand_augment(setup.size)),
        "ImageNet": imagenet(),
        "ImageNet, on_device": imagenet(on_device="normalize"),
    }
    loaders: dict[str, Iterable[Batch]] = {
        name: Loader(setup.open(recipe), device=setup.device) for name, recipe in recipes.items()
    }
    loaders["Images, pinning DataLoader"] = DataLoader(
        setup.open(recipes["Images"]), batch_size=None, pin_memory=setup.device == "cuda"
    )
    return loaders


def measure_waiting(setup: Setup, processor: str, parts: Sequence[str]) -> None:
    loaders = open_loaders(setup)
    with contextlib.closing(iter(loaders["Images"])) as batches:
        resident = {f"one batch kept on the {processor}": itertools.repeat(next(batches))}
    for model in filter(MODELS.__contains__, parts):
        training = setup.measure({**resident, **loaders}, make_resnet_step(model, setup.device))
        title = f"{model} images/s, and the share of its speed that it loses"
        show(title, training, as_time_lost=True)
    if "idle" in parts:
        idle = setup.measure(loaders, lambda batch: batch[0].to(setup.device, non_blocking=True))
        show(f"images/s onto an idle {processor}, and times the first", idle)
