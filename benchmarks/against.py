"""Compare this checkout's speed with that of another, such as the commit before a change.

    python benchmarks/against.py OTHER_CHECKOUT FOLDER_OF_JPEGS

Every round runs both in fresh processes, and the other one twice: the ratio of its two runs is the
noise.
"""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import TIMED_RECORDS, write_data
from rounds import checkouts_against, interleaved, speed_against
from trial import in_new_process
from workloads import WORKLOADS


def rate(checkout: Path, seconds: float, workload: str, name: str, files: list[str]) -> float:
    os.environ["PYTHONPATH"] = str(checkout)
    return in_new_process("rate", seconds, workload, name, files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="a directory that holds another tfbridge/")
    parser.add_argument("folder", type=Path, help="JPEGs, searched recursively")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=3, help="timed, in each trial")
    args = parser.parse_args()
    checkouts = checkouts_against(args.other)
    for checkout in checkouts.values():  # One from before this command compiles as it starts.
        subprocess.run(
            [sys.executable, "-m", "tfbridge", "compile"], cwd=checkout, capture_output=True
        )
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        os.environ["TFBRIDGE_CACHE"] = scratch
        names = {name for own in args.only for name in WORKLOADS[own].contenders} - {"FFCV"}
        files_of = functools.cache(
            lambda data: write_data(
                data, TIMED_RECORDS[data], Path(scratch, data), args.folder, names, None
            )
        )
        for workload in args.only:
            files = files_of(WORKLOADS[workload].data)
            names_of = WORKLOADS[workload].contenders
            for name in (own for own in names_of if own.startswith(("tfbridge", "Images"))):
                trial = args.seconds, workload, name, files.get(name, files[""])
                timers = {key: functools.partial(rate, at, *trial) for key, at in checkouts.items()}
                rates = interleaved(timers, args.rounds)
                median = f"{statistics.median(rates['this']):>10,.0f} records/s"
                print(f"{workload:<20}{name:<26}{median}  {speed_against(rates)}", flush=True)


if __name__ == "__main__":
    main()
