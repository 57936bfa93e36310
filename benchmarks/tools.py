"""Compare `tfbridge windows` with a TensorFlow loop, and `tfbridge rebalance` with Apache Beam.

    python benchmarks/tools.py

It needs about 12 GB of temporary space. Contenders take turns, each in a fresh process.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from tool_baselines import LENGTH, SHARDS

import tfbridge

CORPUS_TOKENS, BASELINE_TOKENS = 500_000_000, 25_600_000
RECORDS = ROWS = 2_000_000


class Run(NamedTuple):
    seconds: float
    own_mb: float  # Resident memory that is not a mapped file.
    printed: str


def run(*arguments: Any) -> Run:
    shutil.rmtree("out", ignore_errors=True)
    os.sync()  # So that nobody waits for the writes of the run before.
    environment = {**os.environ, "NO_GCE_CHECK": "true", "CUDA_VISIBLE_DEVICES": ""}
    command, started, peak = [sys.executable, *map(str, arguments)], time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return Run(seconds, peak / 1e6, process.stdout.read().decode())


def compare(
    title: str, ours: list, count: int, theirs: list, their_count: int, rounds: int
) -> None:
    script, pairs = Path(__file__).with_name("tool_baselines.py"), []
    for number in range(rounds):
        order = [["-m", "tfbridge", *ours], [script, *theirs]][:: -1 if number % 2 else 1]
        own, other = [run(*command) for command in order][:: -1 if number % 2 else 1]
        if f"Wrote {count:,} records" not in own.printed:
            raise SystemExit(f"expected {count} records: {own.printed}")
        pairs.append((count / own.seconds, their_count / float(other.printed), own.own_mb))
    own_rates, their_rates, memory = zip(*pairs)
    ratios = np.divide(own_rates, their_rates)
    print(
        f"{title}: {statistics.median(own_rates):,.0f} records/s against "
        f"{statistics.median(their_rates):,.0f}, {np.median(ratios):.1f} times "
        f"({ratios.min():.1f} to {ratios.max():.1f}), in {max(memory):.0f} MB",
        flush=True,
    )


def write_tokens(path: str, count: int) -> None:
    """Log-uniform ids, which like real ones take one, two or three bytes."""
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for first in range(0, count, 1 << 24):
            exponents = rng.random(min(count - first, 1 << 24), np.float32)
            (50257**exponents).astype("<u2").tofile(file)


def measure_windows(rounds: int) -> None:
    write_tokens("corpus.bin", CORPUS_TOKENS)
    write_tokens("part.bin", BASELINE_TOKENS)
    ours = [
        "windows",
        "--input-file-path",
        "corpus.bin",
        "--dtype",
        "uint16",
        "--output-file-path",
        "out",
    ]
    theirs = ["windows", "part.bin", "out"]
    compare("windows", ours, CORPUS_TOKENS // LENGTH, theirs, BASELINE_TOKENS // LENGTH, rounds)


def measure_rebalance(filetype: str, source: str, count: int, rounds: int) -> None:
    ours = ["rebalance", "--filetype", filetype, "--output-path", "out/x"]
    ours += ["--num-output-files", SHARDS, "--input-path"]
    theirs = ["rebalance", filetype, source, "out/x"]
    compare(f"rebalance {filetype}", [*ours, source], count, theirs, count, rounds)
    with open("tenfold", "wb") as tenfold:
        for _ in range(10):
            with open(source, "rb") as file:
                shutil.copyfileobj(file, tenfold)
    memory = run("-m", "tfbridge", *ours, "tenfold").own_mb
    print(f"  one file of ten times the data: {memory:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        os.chdir(scratch)
        write_tokens("records.bin", RECORDS * LENGTH)
        (records,) = tfbridge.write_windows("records.bin", "in", num_output=1, dtype="uint16")[
            "files"
        ]
        with open("rows.csv", "w") as file:
            for n in range(ROWS):
                note = f'"item {n}, with a comma"' if n % 10 == 0 else f"item {n}"
                file.write(
                    f"{n},{n * 0.37:.2f},2024-01-{n % 28 + 1:02d},{note},{n * 7919 % 1000}\n"
                )
        seconds = [run("-m", "tfbridge", "--help").seconds for _ in range(rounds)]
        print(f"--help: {statistics.median(seconds):.2f} s", flush=True)
        measure_windows(rounds)
        measure_rebalance("tfrecord", records, RECORDS, rounds)
        measure_rebalance("csv", "rows.csv", ROWS, rounds)


if __name__ == "__main__":
    main()
