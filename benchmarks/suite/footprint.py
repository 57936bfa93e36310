"""Measure what loading images costs besides throughput: start-up time, memory, and the GIL."""

from __future__ import annotations

import itertools
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
from baselines.transforms import make_transform
from generating.images import write_image_shards
from measuring import start_up
from measuring.machine import scaled, scratch_folder
from measuring.processes import Child, in_new_process
from measuring.rounds import spread
from torch.utils.data import DataLoader

import tfbridge

RECORDS = 4096
MEMORY_EPOCHS = 5
IMAGENET_MODES = ("training", "evaluation")
TRANSFORMS = ("crop-and-flip", "bicubic-evaluation", "rand-augment", "ten-views")
SAMPLES_PER_SECOND = 500
SETTLING_SECONDS = 1


def run(
    images: Path,
    rounds: int = 3,
    seconds: float = 10,
    only: Sequence[str] = ("start", "first-run", "memory", "gil"),
    scale: float = 1,
) -> None:
    """Measure each part. The GIL is sampled for `seconds`, rounded up."""
    with scratch_folder() as scratch:
        files = write_image_shards(images, scratch / "original", scaled(RECORDS, scale, 64))
        in_new_process(start_up.time_first_batch, files)  # Builds the indexes.
        if "start" in only:
            times = [in_new_process(start_up.time_first_batch, files) for _ in range(3 * rounds)]
            print(f"seconds to the first batch, beyond importing torch: {spread(times)}")
        if "first-run" in only:
            first, compiled, rate = zip(*(time_first_run(files) for _ in range(rounds)))
            print(f"seconds to the first batch, with an empty Numba cache: {spread(first)}")
            print(
                f"  compiled after {spread(compiled, '.0f')} s, at {spread(rate, '.0f')} images/s"
            )
        if "memory" in only:
            highest, peaks = in_new_process(start_up.measure_peaks, files, MEMORY_EPOCHS)
            by_epoch = ", ".join(f"{peak:.0f}" for peak in peaks)
            print(f"peak MB beyond importing torch: {highest:.0f}; seen in each epoch: {by_epoch}")
        if "gil" in only:
            report = tfbridge.optimize_images(files, scratch / "optimized")
            print(f"optimize: {report['bytes_after'] / report['bytes_before'] - 1:+.1%} in size")
            measure_gil(files, report["files"], rounds, math.ceil(seconds))


def time_first_run(files: list[str]) -> start_up.FirstRun:
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as empty_cache:  # noqa: SIM117
        with Child(settings={"NUMBA_CACHE_DIR": empty_cache}) as child:
            return child.call(start_up.time_first_run, files)


def load_forever(mode: str, files: list[str], ready_path: str) -> None:
    if mode in IMAGENET_MODES:
        recipe = tfbridge.ImageNet(train=mode == "training")
    else:
        recipe = tfbridge.Images(make_transform(mode))
    # One thread, which leaves a core to the profiler. Tasks are the same with any number.
    dataset = tfbridge.TFRecordShards(files * 8, transform=recipe, batch_size=64, num_threads=1)
    Path(ready_path).touch()
    for epoch in itertools.count():
        dataset.set_epoch(epoch)
        for _ in DataLoader(dataset, batch_size=None):
            pass


def hold_gil_forever(ready_path: str) -> None:
    Path(ready_path).touch()
    while True:
        pass


def sample_gil(seconds: int, work: Callable[..., None], *arguments: object) -> float:
    """Return py-spy's count of samples with the GIL, for each second of `work`'s processor time.

    `work` never returns. Its last argument is a path, which it creates when it has started.
    """
    with tempfile.TemporaryDirectory() as folder, Child() as child:
        ready_path = f"{folder}/ready"
        child.submit(work, *arguments, ready_path)
        while not os.path.exists(ready_path):
            if child.process.poll() is not None:
                child.result()  # Shows why it ended.
            time.sleep(0.05)
        time.sleep(SETTLING_SECONDS)

        command = [
            str(Path(sys.executable).with_name("py-spy")),
            "record",
            "--gil",
            "--nonblocking",
            "--format=raw",
            f"--rate={SAMPLES_PER_SECOND}",
            f"--duration={seconds}",
            f"--pid={child.process.pid}",
            f"--output={folder}/profile",
        ]
        used_before = processor_seconds(child.process.pid)
        started = time.perf_counter()
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        used = processor_seconds(child.process.pid) - used_before
        busy_share = used / (time.perf_counter() - started)
        child.process.kill()
    # A sample fails when the stack changes under it, which takes the GIL too.
    samples, errors = re.search(r"Samples: (\d+) Errors: (\d+)", printed).groups()
    return (int(samples) + int(errors)) / (busy_share * seconds)


def processor_seconds(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def measure_gil(original: list[str], optimized: list[str], rounds: int, seconds: int) -> None:
    always = sample_gil(seconds, hold_gil_forever)

    def report(kind: str, mode: str, files: list[str]) -> None:
        shares = [sample_gil(seconds, load_forever, mode, files) / always for _ in range(rounds)]
        print(f"time that holds the GIL, {kind}, {mode}: {spread(shares, '.1%')}")

    for mode in IMAGENET_MODES + TRANSFORMS:
        report("original", mode, original)
    for mode in IMAGENET_MODES:
        report("optimized", mode, optimized)
