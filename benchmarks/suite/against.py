"""Compare this checkout's loading with that of another, such as the commit before a change.

Each round starts one process for each side: this checkout, the other, and the other again, for the
noise. The three take turns on each workload, and then go on to the next. They use only tfbridge's
public interface. All ratios are of speeds, so more than 1 means that this checkout is faster.
Images are also counted for each second of processor time.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from baselines.contenders import CONTENDERS
from baselines.workloads import TIMED_RECORDS, WORKLOADS, DataStore, is_ours
from generating import robots
from generating.images import NUM_SHARDS
from generating.records import LONG_TOKENS, TOKENS
from measuring import first_batch
from measuring.batches import Batches, endless, records_per_second
from measuring.checkouts import compile_kernels, describe_speed, sides_against
from measuring.machine import scaled, scratch_folder
from measuring.processes import Child
from measuring.rounds import Figures, rotated

import tfbridge

WARM_UP_SECONDS = 0.3
EPISODES = 50
CACHED_EPISODES = 25  # Few, because each trial first fills the cache.
CACHE_BYTES = 2 << 30
FRAME_OPTIONS = {"windows": robots.WINDOWS, "resize": robots.RESIZED, "batch_size": 64}

FIRST_BATCHES = {f"first-batch-{kind.lower()}": kind for kind in first_batch.KINDS}
# In the order in which they run. First batches need a process that has not imported tfbridge.
PARTS = (*FIRST_BATCHES, *WORKLOADS, "frames", "cached-frames", "mix", "cached-records")


class Trial(NamedTuple):
    """A call that a child makes, which returns records a second or, for a first batch, seconds."""

    part: str
    contender: str
    call: Callable[[], float]


def run(
    other: Path,
    images: Path,
    rounds: int = 5,
    seconds: float = 1.2,
    only: Sequence[str] = PARTS,
    scale: float = 1,
) -> None:
    compile_kernels(other)
    sides = sides_against(other)
    with scratch_folder() as scratch:
        inputs = Inputs(images, scratch, scale)
        trials = []
        for part in PARTS:
            if part in only:
                trials += plan_trials(part, inputs, seconds)
        os.sync()  # Or the first round would share the machine with the writing of the inputs.
        results = [{side: [] for side in sides} for _ in trials]
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            run_round(number, sides, trials, results)
    for trial, figures in zip(trials, results):
        show(trial, figures)


class Inputs:
    """Writes and indexes each dataset when it is first needed."""

    def __init__(self, images: Path, scratch: Path, scale: float) -> None:
        self._images = images
        self._scratch = scratch
        self._scale = scale
        self._store = DataStore(images, scratch)

    def shards(self, workload: str, contender: str = "tfbridge") -> list[str]:
        work = WORKLOADS[workload]
        count = scaled(TIMED_RECORDS[work.data], self._scale, NUM_SHARDS * work.batch_size)
        return self._store.files_for(work, contender, count)

    def episodes(self, count: int) -> Path:
        count = scaled(count, self._scale, robots.EPISODES_PER_SHARD)
        directory = self._scratch / f"{count}-episodes"
        if not directory.exists():
            robots.write_episodes(directory, robots.camera_images(self._images), count)
            tfbridge.build_indexes(directory, frames=True)
        return directory


def plan_trials(part: str, inputs: Inputs, seconds: float) -> list[Trial]:
    """Write a part's data, and return its trials."""
    if part in FIRST_BATCHES:
        return [plan_first_batch(part, inputs)]

    openers = {}
    if part in WORKLOADS:
        work = WORKLOADS[part]
        for name in filter(is_ours, work.contenders):
            openers[name] = functools.partial(CONTENDERS[name], work, inputs.shards(part, name))
    elif part == "frames":
        openers["Frames"] = functools.partial(open_frames, inputs.episodes(EPISODES))
    elif part == "cached-frames":
        openers["Frames"] = functools.partial(open_cached_frames, inputs.episodes(CACHED_EPISODES))
    elif part == "mix":
        openers["Mix"] = functools.partial(open_mix, inputs.shards("long-tokens"))
    else:
        openers["tfbridge"] = functools.partial(open_cached_records, inputs.shards("tokens")[:2])
    trials = [
        Trial(part, name, functools.partial(time_batches, opener, seconds))
        for name, opener in openers.items()
    ]
    if "Images" in openers:
        call = functools.partial(time_batches, openers["Images"], seconds, time.process_time)
        trials.append(Trial(part, "Images, processor time", call))
    return trials


def plan_first_batch(part: str, inputs: Inputs) -> Trial:
    kind = FIRST_BATCHES[part]
    if kind == "Frames":
        paths = inputs.episodes(EPISODES)
        options = FRAME_OPTIONS
    elif kind == "Tokens":
        paths = inputs.shards("long-tokens")
        options = {"length": LONG_TOKENS, "batch_size": 32}
    else:
        paths = inputs.shards("training")
        options = {"batch_size": 64}
    call = functools.partial(first_batch.seconds_to_first_batch, kind, paths, options)
    return Trial(part, kind, call)


def open_frames(directory: Path) -> Batches:
    return endless(tfbridge.Frames(directory, **FRAME_OPTIONS))


def open_cached_frames(directory: Path) -> Batches:
    return fill_cache(tfbridge.Frames(directory, cache=private_cache_bytes(), **FRAME_OPTIONS))


def open_mix(files: list[str]) -> Batches:
    recipe = tfbridge.Tokens(LONG_TOKENS)
    half = len(files) // 2
    first = tfbridge.TFRecordShards(files[:half], transform=recipe)
    second = tfbridge.TFRecordShards(files[half:], transform=recipe)
    return endless(tfbridge.Mix([first, second], [0.7, 0.3], batch_size=32))


def open_cached_records(files: list[str]) -> Batches:
    features = {"input_ids": tfbridge.FixedLen((TOKENS,), "int64")}
    dataset = tfbridge.TFRecordShards(
        files, features, batch_size=1024, shuffle=True, cache=private_cache_bytes()
    )
    return fill_cache(dataset)


def private_cache_bytes() -> int:
    """Return a limit that no other side has. Processes with equal limits would share a cache."""
    return CACHE_BYTES + os.getpid()


def fill_cache(dataset: tfbridge.TFRecordShards | tfbridge.Frames) -> Batches:
    """Go through one epoch, and return the batches of those that follow."""
    for _ in dataset:
        pass
    if not dataset.cached_bytes:
        raise RuntimeError("nothing was cached")
    return endless(dataset)


def time_batches(
    open_batches: Callable[[], Batches],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """Return records a second, and leave nothing running that would slow the next trial."""
    with contextlib.closing(open_batches()) as batches:
        rate = records_per_second(batches, seconds, min(WARM_UP_SECONDS, seconds), clock)
    gc.collect()
    return rate


def imported_checkout() -> Path:
    return Path(tfbridge.__file__).resolve().parents[1]


def run_round(
    number: int, sides: dict[str, Path], trials: list[Trial], results: list[Figures]
) -> None:
    """Run every trial on every side, and add the figures to `results`."""
    with contextlib.ExitStack() as stack:
        children = {side: stack.enter_context(Child(checkout)) for side, checkout in sides.items()}
        for position, (trial, figures) in enumerate(zip(trials, results)):
            for side in rotated(list(sides), number + position):
                figures[side].append(children[side].call(trial.call))
        for side, child in children.items():
            imported = child.call(imported_checkout)
            if imported != sides[side]:
                raise SystemExit(f"tfbridge came from {imported}, not from {sides[side]}")


def show(trial: Trial, figures: Figures) -> None:
    median = statistics.median(figures["this"])
    if trial.part in FIRST_BATCHES:
        measured = f"{median:>10.2f} seconds  "
        speeds = {side: [1 / seconds for seconds in times] for side, times in figures.items()}
    else:
        measured = f"{median:>10,.0f} records/s"
        speeds = figures
    print(f"{trial.part:<22}{trial.contender:<26}{measured}  {describe_speed(speeds)}")
