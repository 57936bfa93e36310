"""Compare tfbridge with Pillow, timm, tf.data, DALI, FFCV, tfrecord and plain loops.

First each loader must deliver what Pillow or tf.data does. Then every round runs each once, in a
fresh process and a rotating order.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from baselines.contenders import CONTENDERS
from baselines.same_data import find_difference, summarise
from baselines.workloads import (
    DECODING_ALONE,
    TIMED_RECORDS,
    WORKLOADS,
    DataStore,
    Workload,
    is_ours,
    option_name,
)
from generating.images import NUM_SHARDS
from measuring.batches import records_per_second
from measuring.machine import count_cores, scaled, scratch_folder
from measuring.processes import in_new_process
from measuring.rounds import Figures, best_by_round, interleaved, ratios, spread

WARM_UP_SECONDS = 2  # tf.data's autotuner needs it.
MAX_PARALLEL_CHECKS = 4
# Strong augmentation leaves an image's colour only in the mean of many draws, so few are checked.
AUGMENTED_IMAGES = 16


def run(
    images: Path,
    rounds: int = 5,
    seconds: float = 5,
    only: Sequence[str] = tuple(WORKLOADS),
    contenders: Sequence[str] = tuple(map(option_name, CONTENDERS)),
    scale: float = 1,
    check_only: bool = False,
    chart: Path | None = None,
) -> None:
    results = {}
    with scratch_folder() as scratch:
        store = DataStore(images, scratch)
        for workload in only:
            work = WORKLOADS[workload]
            names = [name for name in work.contenders if option_name(name) in contenders]
            if not names:
                print(f"\n{workload} has none of these contenders")
                continue
            check_data(workload, names, store)
            if not check_only:
                count = scaled(TIMED_RECORDS[work.data], scale, NUM_SHARDS * work.batch_size)
                files = {name: store.files_for(work, name, count) for name in names}
                results[workload] = measure(work, files, rounds, seconds)
                show(work, results[workload])
    if chart and results:
        draw_chart(results, chart)


def summarise_contender(work: Workload, name: str, files: list[str], count: int) -> np.ndarray:
    return summarise(CONTENDERS[name](work, files), count)


def check_data(workload: str, names: list[str], store: DataStore) -> None:
    """Exit unless each contender delivers the reference's data, over a small epoch."""
    work = WORKLOADS[workload]
    count = NUM_SHARDS * work.batch_size
    distinct = AUGMENTED_IMAGES if work.transform and work.shuffle else None
    checked = [name for name in names if name != DECODING_ALONE]
    if work.reference not in checked:
        checked.append(work.reference)
    files = {name: store.files_for(work, name, count, distinct) for name in checked}

    def summary_of(name: str) -> np.ndarray:
        return in_new_process(summarise_contender, work, name, files[name], count)

    with ThreadPoolExecutor(min(count_cores(), MAX_PARALLEL_CHECKS)) as pool:
        summaries = dict(zip(checked, pool.map(summary_of, checked)))
    for name, rows in summaries.items():
        if problem := find_difference(work, name, rows, summaries[work.reference]):
            raise SystemExit(f"on {workload}, {name} does not match {work.reference}: {problem}")
    print(f"\n{workload}: the same data from {'; '.join(checked)}")


def time_contender(work: Workload, name: str, files: list[str], seconds: float) -> float:
    return records_per_second(CONTENDERS[name](work, files), seconds, WARM_UP_SECONDS)


def measure(work: Workload, files: dict[str, list[str]], rounds: int, seconds: float) -> Figures:
    trials = {
        name: functools.partial(in_new_process, time_contender, work, name, paths, seconds)
        for name, paths in files.items()
    }
    return interleaved(trials, rounds)


def show(work: Workload, rates: Figures) -> None:
    """Print each contender's rate and its ratio to its peers, and then ours to each other one."""
    for name in rates:
        line = f"  {name:<25}{statistics.median(rates[name]):>11,.0f} records/s"
        if peers := [peer for peer in work.contenders[name] if peer in rates]:
            line += f"  {spread(ratios(rates[name], best_by_round(rates, peers)))} times "
            if len(peers) > 1:
                line += "the fastest of "
            line += "; ".join(peers)
        print(line)
    first, *others = rates
    if is_ours(first):
        for other in others:
            print(f"  {first} is {spread(ratios(rates[first], rates[other]))} times {other}")


def draw_chart(results: dict[str, Figures], path: Path) -> None:
    from tfbridge.tools.bench.charts import Panel, write_chart

    panels = []
    for workload, rates in results.items():
        medians = {name: statistics.median(values) for name, values in rates.items()}
        fastest_first = sorted(medians, key=medians.get, reverse=True)
        bars = {name: medians[name] for name in fastest_first}
        subject = workload.replace("-", " ").capitalize()
        title = f"{subject}: records a second on {count_cores()} cores"
        panels.append(Panel(title, bars, [name for name in bars if is_ours(name)]))
    write_chart(panels, path)
