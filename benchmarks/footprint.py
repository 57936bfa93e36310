"""What loading images costs besides throughput: start-up time, memory, and the GIL.

python benchmarks/footprint.py FOLDER_OF_JPEGS
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from rounds import spread
from shards import write_shards

import tfbridge

RECORDS, MEMORY_EPOCHS, PROFILED_SECONDS = 4096, 5, 10
TRANSFORMS = "crop-and-flip", "bicubic-evaluation", "rand-augment", "ten-views"

START_AND_MEMORY = """
import json, sys, time, psutil, torch.utils.data
resident = lambda: psutil.Process().memory_info().rss / 1e6
before, started = resident(), time.perf_counter()
from tfbridge import ImageNet, TFRecordShards
dataset = TFRecordShards(sys.argv[2:], transform=ImageNet(train=True), batch_size=64, shuffle=True)
loader = torch.utils.data.DataLoader(dataset, batch_size=None)
next(iter(loader))
first, peaks = time.perf_counter() - started, []
for epoch in range(1, 1 + int(sys.argv[1])):
    dataset.set_epoch(epoch)
    peaks.append(max(resident() for batch in loader) - before)
highest = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([first, peaks, int(highest.split()[1]) * 1024 / 1e6 - before]))
"""

FIRST_RUN = """
import json, sys, time, torch.utils.data
started = time.perf_counter()
from tfbridge import ImageNet, TFRecordShards
from tfbridge.backends import compiling
dataset = TFRecordShards(sys.argv[1:], transform=ImageNet(train=True), batch_size=64, shuffle=True)
times = []
while not times or compiling.is_waiting():
    for batch in torch.utils.data.DataLoader(dataset, batch_size=None):
        times.append(time.perf_counter() - started)
        if not compiling.is_waiting():
            break
print(json.dumps([times[0], times[-1], 64 * len(times) / times[-1]]))
"""

# One thread, which leaves a core to the profiler. Tasks are the same with any number.
ENDLESS = """
import sys, torch.utils.data
from tfbridge import ImageNet, Images, TFRecordShards
if sys.argv[1] in ("training", "evaluation"):
    recipe = ImageNet(train=sys.argv[1] == "training")
else:
    from transforms import named
    recipe = Images(named(sys.argv[1]))
dataset = TFRecordShards(sys.argv[2:] * 8, transform=recipe, batch_size=64, num_threads=1)
print(flush=True)
while True:
    for batch in torch.utils.data.DataLoader(dataset, batch_size=None):
        pass
"""
CONTROL = "print(flush=True)\nwhile True: pass"


def start_and_memory(files: list[str], epochs: int) -> tuple[float, list[float], float]:
    command = [sys.executable, "-c", START_AND_MEMORY, str(epochs), *files]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def first_run(files: list[str]) -> list[float]:
    """With an empty Numba cache: seconds to the first batch and to the kernels, and the rate."""
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as cache:
        command = [sys.executable, "-c", FIRST_RUN, *files]
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
        return json.loads(
            subprocess.run(command, env=environment, capture_output=True, check=True).stdout
        )


def samples_with_the_gil(code: str, *arguments: str) -> float:
    """py-spy's count for each second of the process's processor time."""
    spy = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking"]
    spy += ["--rate=500", f"--duration={PROFILED_SECONDS}", "--format=raw"]
    process = psutil.Popen(
        [sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, cwd=Path(__file__).parent
    )
    try:
        process.stdout.readline()
        time.sleep(1)
        with tempfile.NamedTemporaryFile("r") as profile:
            used, started = sum(process.cpu_times()[:2]), time.perf_counter()
            command = [*spy, f"--pid={process.pid}", f"--output={profile.name}"]
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
            busy = (sum(process.cpu_times()[:2]) - used) / (time.perf_counter() - started)
    finally:
        process.kill()
        process.wait()
    # A sample fails when the stack changes under it, which takes the GIL too.
    counts = printed.rpartition("Samples:")[2].replace("Errors:", "").split()[:2]
    return sum(map(int, counts)) / (busy * PROFILED_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="JPEGs, searched recursively")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    compileall.compile_dir(Path(tfbridge.__file__).parent, quiet=1)  # As pip does on installing.
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        os.environ["TFBRIDGE_CACHE"] = scratch
        files = write_shards(args.folder, Path(scratch, "original", "train"), RECORDS)
        optimized = tfbridge.optimize_images(files, Path(scratch, "optimized"))
        print(f"optimize: {optimized['bytes_after'] / optimized['bytes_before'] - 1:+.1%} in size")

        tfbridge.compile_kernels()
        start_and_memory(files, 0)
        firsts = [start_and_memory(files, 0)[0] for _ in range(3 * args.rounds)]
        print(f"seconds to the first batch, beyond importing torch: {spread(firsts, '.2f')}")
        first, last, rate = zip(*(first_run(files) for _ in range(args.rounds)))
        print(f"the same with an empty Numba cache: {spread(first, '.2f')}")
        print(f"  compiled after {spread(last, '.0f')} s, at {spread(rate, '.0f')} images/s")
        _, peaks, highest = start_and_memory(files, MEMORY_EPOCHS)
        by_epoch = ", ".join(f"{peak:.0f}" for peak in peaks)
        print(f"peak MB beyond importing torch: {highest:.0f}; seen in each epoch: {by_epoch}")

        always = samples_with_the_gil(CONTROL)
        for name, own in ("original", files), ("optimized", optimized["files"]):
            for mode in ("training", "evaluation", *TRANSFORMS * (name == "original")):
                rounds = range(args.rounds)
                shares = [samples_with_the_gil(ENDLESS, mode, *own) / always for _ in rounds]
                print(f"time that holds the GIL, {name}, {mode}: {spread(shares, '.1%')}")


if __name__ == "__main__":
    main()
