"""Loading Numba's kernels: at once, or only when a process of their own has compiled them.

A thread would not do for that, as compiling holds the GIL and must not be under way at a fork.
"""

from __future__ import annotations

import contextlib
import contextvars
import fcntl
import gc
import importlib
import json
import logging
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tfbridge.storage import locks

_AHEAD = "Later runs reuse them, and `tfbridge compile` does it ahead."
_NOT_KEPT = "It has nowhere to keep them: set NUMBA_CACHE_DIR to a writable folder."
_PROGRAM = "from tfbridge.backends import compiling; compiling.main()"
_log = logging.getLogger("tfbridge")


class KernelModule(NamedTuple):
    """A module of Numba kernels, by its name after "tfbridge.", and what it should `prepare`."""

    name: str
    operations: tuple[int, ...] = ()


class NotCompiled(BaseException):
    """A kernel is not in the cache. Numba would take an `Exception` for a fault in the kernel."""


may_compile = contextvars.ContextVar("may_compile", default=True)
# The parts that were found missing. For each, None until it is given to a process.
_compilers: dict[KernelModule, Any] = {}
_awaited: set[KernelModule] = (
    set()
)  # Those for which another process's compiler has been waited for.
_said: set[str] = set()
num_fallbacks = 0  # Tells a caller whether anything that it opened got the reference.


def load(part: KernelModule) -> Any:
    """Return a part's module, compiling whatever the cache lacks."""
    module = import_without_gc(f"tfbridge.{part.name}")
    if part.operations:
        module.prepare(part.operations)
    return module


def load_if_compiled(part: KernelModule) -> Any:
    """Return a part's module, or None until it has been compiled. `start` begins that."""
    global num_fallbacks
    if part not in _compilers:
        if module := _from_cache(part):
            return module
        _compilers[part] = None
    elif not is_waiting():
        return load(part)  # If that process failed, this compiles, or shows the error.
    num_fallbacks += 1
    return None


def start() -> None:
    """Start one process to compile the parts that were found missing, unless the host has one."""
    if missing := [part for part, process in list(_compilers.items()) if process is None]:
        _compilers.update(dict.fromkeys(missing, _started(missing)))


def is_waiting() -> bool:
    """Return whether any part that was found missing is still being compiled."""
    start()
    processes = list(_compilers.values())
    # Forked workers cannot wait for the process, but they do see its pipe close.
    pipes = {process.stdout for process in processes if process}
    return None in processes or len(multiprocessing.connection.wait(pipes, 0)) < len(pipes)


def say_once(doing: str, is_kept: bool = True) -> None:
    """Log why things are slow for now. Without a handler, that goes to standard error."""
    if doing not in _said:
        _said.add(doing)
        outlook = _AHEAD if is_kept else _NOT_KEPT
        _log.warning("tfbridge is compiling its kernels%s. %s", doing, outlook)


def import_without_gc(name: str) -> Any:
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


def _from_cache(part: KernelModule) -> Any:
    """Return a part's module, or None if the cache lacks any of its kernels."""
    token = may_compile.set(False)
    try:
        return load(part)
    except NotCompiled:
        return None
    finally:
        may_compile.reset(token)


@contextlib.contextmanager
def _compiler_lock() -> Iterator[list[int]]:
    """Yield the descriptor that a host's one compiler holds, or raise BlockingIOError if it runs.

    The list is empty where there are no locks. Closing leaves the lock to whoever has inherited it.
    """
    kernels = repr((__file__, sys.version, os.environ.get("NUMBA_CACHE_DIR")))
    name = f"tfbridge-compiler-{os.getuid()}-{zlib.crc32(os.fsencode(kernels)):08x}.lock"
    with contextlib.ExitStack() as opened:
        try:
            descriptor = locks.open_file(os.path.join(tempfile.gettempdir(), name))
            opened.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = [descriptor]
        except BlockingIOError:
            raise
        except OSError:  # Work is then only repeated.
            held = []
        yield held


def _started(parts: list[KernelModule]) -> Any:
    """Start a process that compiles the parts, and return it.

    Return None while the host has another such process. Return False if that one has compiled
    them, or if none can start.
    """
    try:
        with _compiler_lock() as lock:
            is_done = all(part in _awaited and _from_cache(part) for part in parts)
            return False if is_done else _spawn(parts, lock)
    except BlockingIOError:
        _awaited.update(parts)
        return None


def _spawn(parts: Iterable[KernelModule], lock: list[int]) -> Any:
    """Start a process that compiles and holds `lock`, and return it, or False if none can start.

    It may outlive this one, so that short runs fill the cache too.
    """
    if not sys.executable or getattr(sys, "frozen", False):  # That would be the user's program.
        return False
    command = [sys.executable, "-c", _PROGRAM, json.dumps(list(parts))]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    quiet: Any = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with contextlib.suppress(OSError):
        process = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, pass_fds=lock, **quiet
        )
        say_once(" in the background, and loads more slowly for about a minute")
        return process
    return False


def main() -> None:
    for name, operations in json.loads(sys.argv[1]):
        load(KernelModule(name, tuple(operations)))
