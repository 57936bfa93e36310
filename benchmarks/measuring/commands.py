"""Time one of tfbridge's commands as a whole process. It writes to "out" in the working folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from measuring.processes import THIS_CHECKOUT, child_environment

POLL_SECONDS = 0.01


class Finished(NamedTuple):
    seconds: float
    private_mb: float  # The peak of resident memory that is not a mapped file.
    printed: str


def clear_output() -> None:
    """Remove "out" and flush the disk, so that no trial waits for the writes of the last one."""
    shutil.rmtree("out", ignore_errors=True)
    os.sync()


def tfbridge_command(*arguments: object) -> list[str]:
    return ["-m", "tfbridge", *map(str, arguments)]


def run_python(arguments: Sequence[str], checkout: Path = THIS_CHECKOUT) -> Finished:
    """Run Python with these arguments, on the tfbridge of `checkout`."""
    clear_output()
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen(
            [sys.executable, *arguments],
            env=child_environment(checkout),
            stdout=subprocess.PIPE,
            stderr=log,
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                peak_bytes = max(peak_bytes, memory.rss - getattr(memory, "shared", 0))
            time.sleep(POLL_SECONDS)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return Finished(seconds, peak_bytes / 1e6, process.stdout.read().decode())
