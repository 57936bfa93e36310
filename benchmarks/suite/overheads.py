"""Measure what loading takes from the training thread, and what the counters take from loading.

A loop of tiny torch calls stands in for a model on a GPU, whose thread mostly launches kernels.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from unittest import mock

import torch
from baselines.contenders import CONTENDERS
from baselines.transforms import make_transform
from baselines.workloads import TIMED_RECORDS, WORKLOADS, DataStore
from generating.images import NUM_SHARDS
from measuring.batches import Batches, records_per_second
from measuring.machine import count_cores, scaled, scratch_folder
from measuring.rounds import interleaved, ratios, spread

from tfbridge import Images, Loader, TFRecordShards
from tfbridge.host.counters import Counters, timed

BATCH_SIZE = 64
WARM_UP_STEPS = 10
TIMED_CALLS = 20_000
LOADER_SHARE = 0.8  # Of the cores that the training thread leaves.
COUNTED_WORKLOADS = ("training", "rand-augment", "tokens", "scalars", "wide-records")


def run(
    images: Path,
    rounds: int = 7,
    seconds: float = 1.5,
    only: Sequence[str] = ("tiny-calls", "counters"),
    scale: float = 1,
) -> None:
    with scratch_folder() as scratch:
        store = DataStore(images, scratch)

        def files_for(workload: str) -> list[str]:
            work = WORKLOADS[workload]
            count = scaled(TIMED_RECORDS[work.data], scale, NUM_SHARDS * work.batch_size)
            return store.files_for(work, "tfbridge", count)

        if "tiny-calls" in only:
            measure_tiny_calls(files_for("training"), rounds, seconds)
        if "counters" in only:
            print("\nthe share of the processor time that the counters take")
            for workload in COUNTED_WORKLOADS:
                measure_counters(workload, files_for(workload), rounds, seconds)


def make_tiny_step(seconds: float) -> Callable[[], None]:
    """Return a step of tiny torch calls that takes about so long when nothing else runs."""
    number = torch.zeros(1)
    seconds_per_call = timeit.timeit(number.neg, number=TIMED_CALLS) / TIMED_CALLS
    num_calls = round(seconds / seconds_per_call)

    def step() -> None:
        for _ in range(num_calls):
            number.neg()

    return step


def steps_per_second(loader: Iterable[object], step: Callable[[], None], seconds: float) -> float:
    batches = iter(loader)
    for _ in itertools.islice(batches, WARM_UP_STEPS):
        step()
    count = 0
    started = time.perf_counter()
    while time.perf_counter() - started < seconds:
        next(batches)
        step()
        count += 1
    return count / (time.perf_counter() - started)


def measure_tiny_calls(files: list[str], rounds: int, seconds: float) -> None:
    recipe = Images(make_transform("crop-and-flip"))
    dataset = TFRecordShards(files * 100, transform=recipe, batch_size=BATCH_SIZE, shuffle=True)
    loader = Loader(dataset)
    cores = count_cores()
    batch_seconds = cores / steps_per_second(loader, lambda: None, seconds)
    step = make_tiny_step(batch_seconds / (LOADER_SHARE * max(cores - 1, 1)))
    trials = {
        "alone": functools.partial(steps_per_second, itertools.repeat(None), step, seconds),
        "loaded": functools.partial(steps_per_second, loader, step, seconds),
    }
    rates = interleaved(trials, rounds)
    lost = [1 - ratio for ratio in ratios(rates["loaded"], rates["alone"])]
    print(f"a loop of tiny torch calls, {statistics.median(rates['alone']):.1f} steps/s alone")
    print(f"  the share of its speed that it loses to Images: {spread(lost, '.1%')}")


def seconds_per_block(names_counters: bool) -> float:
    """Return the cost of a `timed` block, which either names its counters or inherits them."""
    counters = Counters()
    variables = {"timed": timed, "counters": counters if names_counters else None}
    block = "with timed('inner', counters): pass"
    with timed("outer", counters):
        return timeit.timeit(block, number=TIMED_CALLS, globals=variables) / TIMED_CALLS


def counters_share(batches: Batches, seconds: float) -> float:
    """Return the share of processor time in timed blocks, as their number times their cost.

    It is too small to be seen as a difference between two runs.
    """
    kinds = []
    create = timed.__init__

    def noting_create(block: timed, stage: str, *named: object) -> None:
        kinds.append(bool(named))
        create(block, stage, *named)

    with mock.patch.object(timed, "__init__", noting_create):
        started = time.process_time()
        records_per_second(batches, seconds, warm_up_seconds=0)
        processor_seconds = time.process_time() - started
    costs = [kinds.count(kind) * seconds_per_block(kind) for kind in (False, True)]
    return sum(costs) / processor_seconds


def measure_counters(workload: str, files: list[str], rounds: int, seconds: float) -> None:
    work = WORKLOADS[workload]
    ours, *_ = work.contenders
    with contextlib.closing(CONTENDERS[ours](work, files)) as batches:
        next(batches)
        shares = [counters_share(batches, seconds / 3) for _ in range(rounds)]
    print(f"  {workload:<16}{spread(shares, '.2%')}")
