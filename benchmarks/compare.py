"""Compare tfbridge, tf.data and tfrecord + Pillow + torchvision on shards of your JPEGs.

    python benchmarks/imagenet.py FOLDER

Every round runs each loader once, in a fresh process and in a rotating order. A ratio is taken
within a round, so that drift in the machine's speed cancels.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from contenders import BATCH_SIZE, CONTENDERS, WARM_UP_BATCHES, cores
from shards import write_shards

BASELINE = "tf.data"
MEMORY_PARTS = 5


def run_epoch(name: str, mode: str, files: list[str], scratch: str) -> dict[str, Any]:
    script = Path(__file__).with_name("contenders.py")
    environment = {"NO_GCE_CHECK": "true", "CUDA_VISIBLE_DEVICES": "", "TFBRIDGE_CACHE": scratch}
    finished = subprocess.run(
        [sys.executable, str(script), name, mode, *files],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        raise SystemExit(f"{name} failed:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


def compare(mode: str, files: list[str], rounds: int, scratch: str) -> None:
    names = list(CONTENDERS)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            rates[name].append(run_epoch(name, mode, files, scratch)["images_per_second"])
    print(f"\n{mode:<12}{'images/s':>10}   times {BASELINE}: median (range)")
    for name, own in rates.items():
        ratios = [rate / baseline for rate, baseline in zip(own, rates[BASELINE])]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:<12}{statistics.median(own):>10.0f}   {spread}", flush=True)


def show_memory(files: list[str], scratch: str) -> None:
    result = run_epoch("tfbridge", "training", files * MEMORY_PARTS, scratch)
    resident = result["resident_mb"]
    size = len(resident) // MEMORY_PARTS
    peaks = [max(resident[part * size : (part + 1) * size]) for part in range(MEMORY_PARTS)]
    print(f"\ntfbridge's peak resident MB in each fifth of an epoch of {result['images']} images:")
    print("  ".join(f"{peak:.0f}" for peak in peaks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="JPEGs, searched recursively")
    parser.add_argument("--records", type=int, default=8192, help="images are repeated to this")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    minimum = (WARM_UP_BATCHES + 2 + cores()) * BATCH_SIZE
    if args.records < minimum or args.rounds < 1:
        parser.error(f"at least {minimum} records and 1 round are needed")
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        files = write_shards(args.folder, Path(scratch, "train"), args.records)
        print(f"{args.records} records, batches of {BATCH_SIZE}, {cores()} cores")
        for mode in ("training", "evaluation"):
            compare(mode, files, args.rounds, scratch)
        show_memory(files, scratch)


if __name__ == "__main__":
    main()
