"""Compare this checkout of tfbridge with another.

There are three sides: "this", "other", and the other "again". The ratio of the last two is noise.
"""

from __future__ import annotations

import compileall
import subprocess
import sys
from pathlib import Path

from measuring.processes import THIS_CHECKOUT, child_environment
from measuring.rounds import Figures, ratios, spread


def compile_kernels(checkout: Path) -> None:
    """Compile a checkout's bytecode and kernels, or its first trials would be slow."""
    compileall.compile_dir(checkout / "tfbridge", quiet=1)
    command = [sys.executable, "-m", "tfbridge", "compile"]
    environment = child_environment(checkout)
    done = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if done.returncode:
        # Not an error: a checkout from before this command compiles as it starts.
        print(f"`tfbridge compile` failed in {checkout}:\n{done.stderr}", file=sys.stderr)


def sides_against(other: Path) -> dict[str, Path]:
    """Return each side's checkout."""
    return {"this": THIS_CHECKOUT, "other": other, "again": other}


def describe_speed(speeds: Figures) -> str:
    """Describe this side's speed relative to the other's, and the noise."""
    speed = spread(ratios(speeds["this"], speeds["other"]))
    noise = spread(ratios(speeds["again"], speeds["other"]))
    return f"{speed} times the other's speed; noise {noise}"
