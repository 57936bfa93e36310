"""Compare tfbridge with Pillow, timm, tf.data, DALI, FFCV, tfrecord and plain loops.

    python benchmarks/compare.py FOLDER_OF_JPEGS

First each loader must deliver what Pillow or tf.data does. Then every round runs each once, in a
fresh process and a rotating order. A ratio is taken within a round, so that drift cancels.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from contenders import text_index_dir
from own_transforms import write_ffcv_store
from rounds import apart, interleaved, spread
from same_data import difference
from shards import write_shards
from trial import in_new_process
from workloads import LONG_TOKENS, SHRUNK, WORKLOADS, cores, write_scalars, write_tokens

import tfbridge
from tfbridge.tools.bench.charts import Panel, write_chart

TIMED_RECORDS = {"images": 8192, "small images": 8192, "tokens": 1 << 20, "scalars": 1 << 18}
TIMED_RECORDS["long tokens"] = 1 << 16
Files = dict[str, list[str]]
Rates = dict[str, list[float]]


def shrunk(files: list[str], directory: Path) -> list[str]:
    return tfbridge.optimize_images(files, f"{directory}-small", short_side=256)["files"]


def write_data(
    data: str, count: int, directory: Path, folder: Path, names: set[str], distinct: int | None
) -> Files:
    """The files of contenders that have their own, and under "" those of everyone else."""
    if data == "small images":
        originals = write_shards(folder, directory / "train", count, distinct=distinct)
        files = {"": shrunk(originals, directory)}
        if "FFCV" in names:
            apart(write_ffcv_store, files[""], store := directory / "store.beton")
            files["FFCV"] = [str(store)]
            sizes = (sum(map(os.path.getsize, own)) / count for own in files.values())
            print("\nbytes an image: {:,.0f} in the shards, {:,.0f} in FFCV's store".format(*sizes))
    elif data == "images":
        files = {"": write_shards(folder, directory / "train", count, distinct=distinct)}
        if "tfbridge, optimized" in names:
            optimized = tfbridge.optimize_images(files[""], f"{directory}-optimized")
            files["tfbridge, optimized"] = optimized["files"]
        if SHRUNK in names:
            files[SHRUNK] = shrunk(files[""], directory)
    elif data == "long tokens":
        files = {"": write_tokens(str(directory), count, LONG_TOKENS)}
    else:
        files = {"": (write_tokens if data == "tokens" else write_scalars)(str(directory), count)}
    tfbridge.build_indexes(files[""], to_text=text_index_dir(files[""]))
    return files


def check(workload: str, files: Files, count: int) -> None:
    work = WORKLOADS[workload]
    names = [name for name in work.contenders if name != "decoding alone"]

    def summary(name: str) -> object:
        return in_new_process("summary", count, workload, name, files.get(name, files[""]))

    with ThreadPoolExecutor(min(cores(), 4)) as pool:
        summaries = dict(zip(names, pool.map(summary, names)))
    for name, rows in summaries.items():
        if problem := difference(work, name, rows, summaries[work.reference]):
            raise SystemExit(f"on {workload}, {name} does not match {work.reference}: {problem}")
    print(f"\n{workload}: the same data from {'; '.join(summaries)}", flush=True)


def measure(workload: str, files: Files, rounds: int, seconds: float) -> Rates:
    def rate(name: str) -> float:
        return in_new_process("rate", seconds, workload, name, files.get(name, files[""]))

    names = WORKLOADS[workload].contenders
    return interleaved({name: functools.partial(rate, name) for name in names}, rounds)


def show(workload: str, rates: Rates) -> None:
    for name, peers in WORKLOADS[workload].contenders.items():
        fastest = map(max, zip(*(rates[peer] for peer in peers)))
        ratios = [own / theirs for own, theirs in zip(rates[name], fastest)]
        print(
            f"  {name:<25}{statistics.median(rates[name]):>11,.0f} records/s  "
            f"{statistics.median(ratios):5.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times "
            f"{'the fastest of ' * (len(peers) > 1)}{'; '.join(peers)}",
            flush=True,
        )
    (ours, peers), *others = WORKLOADS[workload].contenders.items()
    for other in (name for name, _ in others if len(peers) == 1 and name not in peers):
        ratios = [own / theirs for own, theirs in zip(rates[ours], rates[other])]
        print(f"  {ours} is {spread(ratios)} times {other}", flush=True)


def panel(workload: str, rates: Rates) -> Panel:
    medians = {name: statistics.median(own) for name, own in rates.items()}
    bars = dict(sorted(medians.items(), key=lambda bar: -bar[1]))
    title = f"{workload.replace('-', ' ').capitalize()}: records a second on {cores()} cores"
    return Panel(title, bars, [name for name in bars if name.startswith(("tfbridge", "Images"))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="JPEGs, searched recursively")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5, help="0 only checks the data")
    parser.add_argument("--seconds", type=float, default=5, help="timed, in each trial")
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to write")
    args = parser.parse_args()
    tfbridge.compile_kernels()  # Or the reference would stand in for them at first.
    panels, written = [], {}
    names = {name for workload in args.only for name in WORKLOADS[workload].contenders}
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        os.environ["TFBRIDGE_CACHE"] = scratch

        def files_of(data: str, count: int, distinct: int | None = None) -> Files:
            directory = Path(scratch, f"{data}-{count}-{distinct}")
            if directory not in written:
                written[directory] = write_data(
                    data, count, directory, args.folder, names, distinct
                )
            return written[directory]

        for workload in args.only:
            work = WORKLOADS[workload]
            count = 8 * work.batch_size
            # Strong augmentation leaves an image's colour only in the mean of many draws.
            distinct = 16 if work.transform and work.shuffle else None
            check(workload, files_of(work.data, count, distinct), count)
            if args.rounds:
                files = files_of(work.data, TIMED_RECORDS[work.data])
                rates = measure(workload, files, args.rounds, args.seconds)
                show(workload, rates)
                panels.append(panel(workload, rates))
    if args.chart and panels:
        write_chart(panels, args.chart)


if __name__ == "__main__":
    main()
