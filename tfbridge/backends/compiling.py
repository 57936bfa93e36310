"""Loading Numba's kernels: at once, or only when a process of their own has compiled them.

A thread would not do for that, as compiling holds the GIL and must not be under way at a fork.
"""

from __future__ import annotations

import contextlib
import contextvars
import gc
import importlib
import json
import logging
import multiprocessing.connection
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from tfbridge.backends.augment import operations

_AHEAD = "Later runs reuse them, and `tfbridge compile` does it ahead."
_PROGRAM = "from tfbridge.backends import compiling; compiling.main()"
_log = logging.getLogger("tfbridge")


class Part(NamedTuple):
    """A module of `backends.numba`, and the kinds of operation for it to `prepare`, if any."""

    module: str
    kinds: tuple[int, ...] = ()


AUGMENTING = "augment.running"
EVERYTHING = [
    *map(Part, ("reads", "parser", "protobuf.lists", "joining", "positions", "framer", "encoder")),
    *map(Part, ("png", "jpeg.decoder", "pixels", "lanczos")),
    Part(AUGMENTING, tuple(range(operations.ERASE))),
]


class NotCompiled(BaseException):
    """A kernel is not in the cache. Numba would take an `Exception` for a fault in the kernel."""


may_compile = contextvars.ContextVar("may_compile", default=True)
# The parts that were found missing. For each, None until it is given to a process.
_compilers: dict[Part, Any] = {}
_said: set[str] = set()
num_refusals = 0  # Tells a caller whether anything that it opened got a stand-in.


def load(part: Part) -> Any:
    """Return a part's module, compiling whatever the cache lacks."""
    module = imported(f"tfbridge.backends.numba.{part.module}")
    if part.kinds:
        module.prepare(part.kinds)
    return module


def load_if_compiled(part: Part) -> Any:
    """Return a part's module, or None until it has been compiled. `start` begins that."""
    global num_refusals
    if part not in _compilers:
        token = may_compile.set(False)
        try:
            return load(part)
        except NotCompiled:
            _compilers[part] = None
        finally:
            may_compile.reset(token)
    elif not is_waiting():
        return load(part)  # If that process failed, this compiles, or shows the error.
    num_refusals += 1
    return None


def start() -> None:
    """Start one process to compile all the parts that were found missing."""
    if missing := [part for part, process in list(_compilers.items()) if process is None]:
        _compilers.update(dict.fromkeys(missing, _started(missing)))


def is_waiting() -> bool:
    """Return whether any part that was found missing is still being compiled."""
    start()
    # Forked workers cannot wait for the process, but they do see its pipe close.
    pipes = {process.stdout for process in list(_compilers.values()) if process}
    return len(multiprocessing.connection.wait(pipes, 0)) < len(pipes)


def say_once(doing: str) -> None:
    """Log why things are slow for now. Without a handler, that goes to standard error."""
    if doing not in _said:
        _said.add(doing)
        _log.warning("tfbridge is compiling its kernels%s. %s", doing, _AHEAD)


def imported(name: str) -> Any:
    """Import a module with the garbage collector paused.

    Numba makes many objects, and each collection that they set off walks all of torch's.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if was_enabled:
            gc.enable()


def _started(parts: Iterable[Part]) -> Any:
    """Start a process that compiles, and return it, or False if none can start.

    It may outlive this one, so that short runs fill the cache too.
    """
    if not sys.executable or getattr(sys, "frozen", False):  # That would be the user's program.
        return False
    command = [sys.executable, "-c", _PROGRAM, json.dumps(list(parts))]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    quiet: Any = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with contextlib.suppress(OSError):
        process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, **quiet)
        say_once(" in the background, and loads more slowly for about a minute")
        return process
    return False


def main() -> None:
    for module, kinds in json.loads(sys.argv[1]):
        load(Part(module, tuple(kinds)))
