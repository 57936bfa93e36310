"""Measure the time and memory that `select` and `weighted` cost, and what buckets save."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from generating.records import TOKENS, write_tokens
from measuring.machine import proportional_bytes, scaled, scratch_folder
from measuring.processes import in_lockstep
from measuring.rounds import interleaved, ratios, spread

import tfbridge

RECORDS = 1_000_000
COPIES = 10  # The files are listed this many times.
BATCH_SIZE = 1024
RANKS = 2
PADDED_RECORDS = 200_000
FEATURES = {"input_ids": tfbridge.FixedLen(TOKENS, "int64")}


def draw_mask(size: int) -> np.ndarray:
    return np.random.default_rng(0).random(size) < 0.8


def draw_class_weights(size: int) -> np.ndarray:
    """Return weights that balance a hundred classes with a long tail."""
    labels = (100 ** np.random.default_rng(0).random(size)).astype(int)
    return 1 / np.bincount(labels)[labels]


def draw_record_weights(size: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(0, 1, size)


class Sampling(NamedTuple):
    method: str  # Of the dataset.
    draw_argument: Callable[[int], np.ndarray]


SAMPLINGS = {
    "a mask of 80%": Sampling("select", draw_mask),
    "class weights": Sampling("weighted", draw_class_weights),
    "a weight for each": Sampling("weighted", draw_record_weights),
}


def run(
    rounds: int = 25,
    seconds: float = 1.5,
    only: Sequence[str] = ("lengths", "speed", "memory", "padding"),
    scale: float = 1,
) -> None:
    with scratch_folder() as scratch:
        files = write_tokens(scratch / "tokens", scaled(RECORDS, scale, 8))
        if "lengths" in only:
            measure_lengths(files)
        if "speed" in only:
            measure_speed(files * COPIES, True, rounds, seconds)
            measure_speed(files * COPIES, "stream", rounds, seconds)
        if "memory" in only:
            measure_memory(files * COPIES)
        if "padding" in only:
            measure_padding(scratch, scaled(PADDED_RECORDS, scale))


def open_tokens(
    files: list[str], shuffle: bool | str = True, **options: int
) -> tfbridge.TFRecordShards:
    return tfbridge.TFRecordShards(
        files, FEATURES, batch_size=BATCH_SIZE, shuffle=shuffle, **options
    )


def measure_lengths(files: list[str]) -> None:
    dataset = open_tokens(files)
    for when in "first", "kept":
        started = time.perf_counter()
        dataset.lengths("input_ids")
        print(f"lengths of {dataset.num_records:,}, {when}: {time.perf_counter() - started:.2f} s")


def time_new_epoch(
    dataset: tfbridge.TFRecordShards, epochs: Iterator[int], seconds: float
) -> float:
    """Return records a second over the start of the next epoch, its planning included."""
    dataset.set_epoch(next(epochs))
    count = 0
    started = time.perf_counter()
    for batch in dataset:
        count += len(batch["input_ids"])
        if time.perf_counter() - started > seconds:
            break
    return count / (time.perf_counter() - started)


def measure_speed(files: list[str], shuffle: bool | str, rounds: int, seconds: float) -> None:
    whole = open_tokens(files, shuffle)
    datasets = {"whole": whole}
    for name, (method, draw_argument) in SAMPLINGS.items():
        if shuffle is True or method == "select":  # Streaming takes no weights.
            datasets[name] = getattr(whole, method)(draw_argument(whole.num_records))
    trials = {
        name: functools.partial(time_new_epoch, dataset, itertools.count(), seconds)
        for name, dataset in datasets.items()
    }
    interleaved(trials, 1)  # Warms up.
    rates = interleaved(trials, rounds)
    whole_rates = rates.pop("whole")
    print(f"shuffle={shuffle!r}: {spread(whole_rates, ',.0f')} records a second")
    for name, values in rates.items():
        print(f"  {name}: {spread(ratios(values, whole_rates), '.3f')} of that")


def hold_sampling(
    rank: int, ranks: int, files: list[str], sampling: Sampling
) -> Iterator[tuple[float, float] | None]:
    """Make a sampling, and last yield its bytes a record and its seconds. A yield is a barrier."""
    whole = open_tokens(files, rank=rank, world_size=ranks)
    argument = sampling.draw_argument(whole.num_records)
    for _ in whole:
        pass
    yield None
    before = proportional_bytes()
    yield None
    started = time.perf_counter()
    sampled = getattr(whole, sampling.method)(argument)
    seconds = time.perf_counter() - started
    for _ in sampled:  # Shared pages count once they are touched.
        pass
    yield None
    yield (proportional_bytes() - before) / whole.num_records, seconds


def measure_memory(files: list[str]) -> None:
    for name, sampling in SAMPLINGS.items():
        sizes, times = zip(*in_lockstep(hold_sampling, RANKS, files, sampling)[-1])
        print(
            f"{name}: {sum(sizes):.1f} bytes a record for {RANKS} ranks, made in {max(times):.1f} s"
        )


def real_token_share(dataset: tfbridge.TFRecordShards) -> float:
    """Return the share of real tokens once each batch is padded to its longest row."""
    real = 0
    padded = 0
    for batch in dataset:
        lengths = batch["ids"].lengths.numpy()
        real += lengths.sum()
        padded += len(lengths) * lengths.max()
    return real / padded


def measure_padding(scratch: Path, count: int) -> None:
    features = {"ids": tfbridge.VarLen("int64")}
    for sigma in 0.5, 1.0:
        path = scratch / f"lengths-{sigma}"
        with tfbridge.RecordWriter(path) as writer:
            for length in np.random.default_rng(0).lognormal(5, sigma, count).astype(int) + 1:
                writer.write({"ids": np.ones(length, int)})
        for batch_size, ranks in (32, 1), (32, 8), (256, 1):
            whole = tfbridge.TFRecordShards(
                path, features, batch_size=batch_size, shuffle=True, rank=0, world_size=ranks
            )
            bucketed = whole.bucketed(whole.lengths("ids"))
            print(
                f"sigma {sigma}, batches of {batch_size} on {ranks} rank(s): "
                f"{real_token_share(whole):.1%} real tokens, "
                f"and {real_token_share(bucketed):.1%} in buckets"
            )
