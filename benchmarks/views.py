"""What views cost in time and memory, and how much padding buckets save.

python benchmarks/views.py
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rounds import counter, interleaved, spread
from workloads import TOKENS, write_tokens

import tfbridge

BATCH_SIZE, RECORDS_A_COPY, RANKS = 1024, 1_000_000, 2
FEATURES = {"input_ids": tfbridge.FixedLen(TOKENS, "int64")}
PLAIN = "no view"


def mask(size: int) -> Any:
    return np.random.default_rng(0).random(size) < 0.8


def class_weights(size: int) -> Any:
    """Those that balance a hundred classes of a long tail."""
    labels = (100 ** np.random.default_rng(0).random(size)).astype(int)
    return 1 / np.bincount(labels)[labels]


VIEWS: dict[str, tuple[str, Callable[[int], Any]]] = {
    "a mask of 80%": ("select", mask),
    "class weights": ("weighted", class_weights),
    "a weight for each": ("weighted", lambda size: np.random.default_rng(0).lognormal(0, 1, size)),
}


def tokens(files: list[str], shuffle: bool | str = True, **options: Any) -> Any:
    return tfbridge.TFRecordShards(
        files, FEATURES, batch_size=BATCH_SIZE, shuffle=shuffle, **options
    )


def rate(dataset: Any, epochs: Any, seconds: float) -> float:
    dataset.set_epoch(next(epochs))
    count, started = 0, time.perf_counter()
    for batch in dataset:
        count += len(batch["input_ids"])
        if time.perf_counter() - started > seconds:
            break
    return count / (time.perf_counter() - started)


def speed(files: list[str], rounds: int, seconds: float) -> None:
    for shuffle in True, "stream":
        whole = tokens(files, shuffle)
        datasets = {PLAIN: whole}
        for name, (method, make) in VIEWS.items():
            if shuffle is True or method == "select":
                datasets[name] = getattr(whole, method)(make(whole.num_records))
        runs = {
            name: partial(rate, own, itertools.count(), seconds) for name, own in datasets.items()
        }
        interleaved(runs, 1)
        figures = interleaved(runs, rounds)
        print(f"shuffle={shuffle!r}: {spread(figures[PLAIN], ',.0f')} records a second")
        for name in list(figures)[1:]:
            print(f"  {name}: {spread(np.divide(figures[name], figures[PLAIN]), '.3f')} of that")


def resident() -> int:
    """This process's share of the host's memory, in which a shared page counts once in all."""
    return 1024 * (counter("smaps_rollup", "Pss_Anon") + counter("smaps_rollup", "Pss_Shmem"))


def hold_view(files: list[str], name: str, rank: int, together: Any, results: Any) -> None:
    whole, (method, make) = tokens(files, rank=rank, world_size=RANKS), VIEWS[name]
    argument = make(whole.num_records)
    for _ in whole:
        pass
    together.wait()
    before, started = resident(), time.perf_counter()
    together.wait()
    view = getattr(whole, method)(argument)
    took = time.perf_counter() - started
    for _ in view:  # Shared pages count once they are touched.
        pass
    together.wait()
    results.put(((resident() - before) / whole.num_records, took))
    together.wait()


def memory(files: list[str]) -> None:
    context = multiprocessing.get_context("spawn")
    for name in VIEWS:
        together, results = context.Barrier(RANKS), context.SimpleQueue()
        ranks = [
            context.Process(target=hold_view, args=(files, name, rank, together, results))
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        sizes, times = zip(*(results.get() for _ in ranks))
        for rank in ranks:
            rank.join()
        print(
            f"{name}: {sum(sizes):.1f} bytes a record for {RANKS} ranks, made in {max(times):.1f} s"
        )


def scans(files: list[str]) -> None:
    whole = tokens(files)
    for when in "first", "kept":
        started = time.perf_counter()
        whole.lengths("input_ids")
        print(f"lengths of {whole.num_records:,}, {when}: {time.perf_counter() - started:.2f} s")


def padding(directory: Path, count: int) -> None:
    """The share of real tokens once each batch is padded to its longest."""
    for sigma in 0.5, 1.0:
        lengths = np.random.default_rng(0).lognormal(5, sigma, count).astype(int) + 1
        with tfbridge.RecordWriter(path := directory / f"lengths-{sigma}") as writer:
            for length in lengths:
                writer.write({"ids": np.ones(length, int)})
        for size, ranks in (32, 1), (32, 8), (256, 1):
            options = {"batch_size": size, "shuffle": True, "rank": 0, "world_size": ranks}
            whole = tfbridge.TFRecordShards(path, {"ids": tfbridge.VarLen("int64")}, **options)
            shares = []
            for dataset in whole, whole.bucketed(whole.lengths("ids")):
                rows = [batch["ids"].lengths.numpy() for batch in dataset]
                shares.append(sum(map(sum, rows)) / sum(len(own) * own.max() for own in rows))
            print(
                f"sigma {sigma}, batches of {size} on {ranks} rank(s): {shares[0]:.1%} real "
                f"tokens, and {shares[1]:.1%} in buckets"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--copies", type=int, default=10, help=f"of {RECORDS_A_COPY:,} records")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TFBRIDGE_CACHE"] = f"{scratch}/cache"
        files = write_tokens(f"{scratch}/tokens", RECORDS_A_COPY)
        scans(files)
        speed(files * options.copies, options.rounds, options.seconds)
        memory(files * options.copies)
        padding(Path(scratch), 200_000)


if __name__ == "__main__":
    main()
