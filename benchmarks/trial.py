"""One loader on one workload, in a process of its own: timed, or summarised for comparison."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from typing import Any

import numpy as np
from contenders import CONTENDERS, Batches
from workloads import WORKLOADS

WARM_UP_SECONDS = 2  # tf.data's autotuner needs it.
_POOL = 32  # Libraries resize differently, so images are compared as means of such squares.


def in_new_process(action: str, amount: float, workload: str, name: str, files: list[str]) -> Any:
    finished = subprocess.run(
        [sys.executable, __file__, action, str(amount), workload, name, *files],
        env={**os.environ, "NO_GCE_CHECK": "true", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        raise SystemExit(f"{name} failed on {workload}:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


def rate(batches: Batches, seconds: float) -> float:
    def run_for(seconds: float) -> float:
        count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            count += len(next(iter(next(batches).values())))
        return count / elapsed

    next(batches)
    run_for(WARM_UP_SECONDS)
    return run_for(seconds)


def summary(batches: Batches, count: float) -> list[list[float]]:
    """A row for each of the first `count` records: its values, or its label and a thumbnail."""
    rows: list[list[float]] = []
    while len(rows) < count:
        batch = {
            key: np.array(value.as_array() if hasattr(value, "as_array") else value, np.float64)
            for key, value in sorted(next(batches).items())
        }
        if "input_ids" in batch:  # Some shift their labels, and some leave that to the model.
            batch = {"input_ids": batch["input_ids"]}
        if "image" in batch:
            images, labels = batch["image"], batch["label"]
            images = images.transpose(0, 2, 3, 1) if images.shape[1] == 3 else images
            squares = images.reshape(len(images), 224 // _POOL, _POOL, 224 // _POOL, _POOL, 3)
            labels = labels.argmax(1) if labels.ndim == 2 else labels
            batch = {"label": labels, "thumbnail": squares.mean((2, 4))}
        rows += np.hstack([own.reshape(len(own), -1) for own in batch.values()]).tolist()
    return rows


if __name__ == "__main__":
    action, amount, workload, name, *paths = sys.argv[1:]
    stream = CONTENDERS[name](WORKLOADS[workload], paths)
    print(json.dumps({"rate": rate, "summary": summary}[action](stream, float(amount))))
