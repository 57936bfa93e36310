"""Loading modules of Numba kernels: at once, or after a background process has compiled them.

A thread could not compile in the background, because compiling holds the GIL and must not be under
way at a fork. The process fills Numba's cache on disk, and this one then loads from that cache.
"""

from __future__ import annotations

import contextlib
import contextvars
import fcntl
import json
import logging
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, Literal, NamedTuple

from tfbridge.importing import import_without_gc
from tfbridge.storage import locks

_CACHED_ADVICE = "Later runs reuse them, and `tfbridge compile` does it ahead."
_UNCACHED_ADVICE = "It has nowhere to keep them: set NUMBA_CACHE_DIR to a writable folder."
_PROGRAM = "from tfbridge.backends import compiling; compiling.main()"
_log = logging.getLogger("tfbridge")


class KernelModule(NamedTuple):
    """A module of Numba kernels.

    Attributes:
        name: the module's name after "tfbridge.".
        operations: the numbers to pass to the module's `prepare` function, if it has one.
    """

    name: str
    operations: tuple[int, ...] = ()


class NotCompiled(BaseException):
    """A kernel is not in the cache.

    It is no `Exception`, which Numba would catch and report as a fault in the kernel.
    """


# While this is false, a kernel that is not in the cache raises `NotCompiled`.
may_compile = contextvars.ContextVar("may_compile", default=True)
# Counts the loads that gave None, so that a caller can tell if anything fell back on the reference.
num_fallbacks = 0

# Each module that was missing from the cache, with the process that compiles it. That is None until
# one has started, and False if there is no process to wait for.
_compilers: dict[KernelModule, subprocess.Popen[bytes] | Literal[False] | None] = {}
# The modules for which we have waited on a compiler that another process started.
_awaited: set[KernelModule] = set()
_logged_notices: set[str] = set()  # The notices that have been logged.


def load(kernels: KernelModule) -> ModuleType:
    """Import a module of kernels, compiling whatever the cache lacks."""
    module = import_without_gc(f"tfbridge.{kernels.name}")
    if kernels.operations:
        module.prepare(kernels.operations)
    return module


def load_if_compiled(kernels: KernelModule) -> ModuleType | None:
    """Import a module of kernels, or return None until it is compiled. `start` begins that."""
    global num_fallbacks
    if kernels not in _compilers:
        if module := _load_from_cache(kernels):
            return module
        _compilers[kernels] = None
    elif not is_waiting():
        return load(kernels)  # If the background process failed, this compiles, or shows the error.
    num_fallbacks += 1
    return None


def start() -> None:
    """Start one process to compile the modules that were missing, unless the host has one."""
    missing = [kernels for kernels, process in list(_compilers.items()) if process is None]
    if missing:
        _compilers.update(dict.fromkeys(missing, _start_compiler(missing)))


def is_waiting() -> bool:
    """Return whether any module that was missing is still to be compiled."""
    start()
    processes = list(_compilers.values())
    if None in processes:
        return True
    # Forked workers cannot wait for the process, but they do see its pipe close.
    pipes: set[Any] = {process.stdout for process in processes if process}
    closed_pipes = multiprocessing.connection.wait(pipes, 0)
    return len(closed_pipes) < len(pipes)


def log_compiling_once(detail: str, is_cached: bool = True) -> None:
    """Log that compiling slows things down. Without a handler, that goes to standard error."""
    if detail in _logged_notices:
        return
    _logged_notices.add(detail)
    advice = _CACHED_ADVICE if is_cached else _UNCACHED_ADVICE
    _log.warning("tfbridge is compiling its kernels%s. %s", detail, advice)


def _load_from_cache(kernels: KernelModule) -> ModuleType | None:
    """Import a module of kernels, or return None if the cache lacks any of them."""
    token = may_compile.set(False)
    try:
        return load(kernels)
    except NotCompiled:
        return None
    finally:
        may_compile.reset(token)


@contextlib.contextmanager
def _compiler_lock() -> Iterator[list[int]]:
    """Take the lock that allows a host one compiler, and yield its descriptor in a list.

    The list is empty where there are no locks. A child that inherits the descriptor keeps the lock
    after it is closed here. Raises BlockingIOError if a compiler holds the lock.
    """
    installation = repr((__file__, sys.version, os.environ.get("NUMBA_CACHE_DIR")))
    name = f"tfbridge-compiler-{os.getuid()}-{zlib.crc32(os.fsencode(installation)):08x}.lock"
    with contextlib.ExitStack() as cleanup:
        try:
            descriptor = locks.open_file(os.path.join(tempfile.gettempdir(), name))
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            descriptors = [descriptor]
        except BlockingIOError:
            raise
        except OSError:  # Without the lock, work is only repeated.
            descriptors = []
        yield descriptors


def _start_compiler(modules: list[KernelModule]) -> subprocess.Popen[bytes] | Literal[False] | None:
    """Start a process that compiles the modules, and return it.

    Return None while the host has another such process. Return False if that one has compiled
    them, or if none can start.
    """
    try:
        with _compiler_lock() as lock_descriptors:
            if all(kernels in _awaited and _load_from_cache(kernels) for kernels in modules):
                return False
            return _spawn(modules, lock_descriptors)
    except BlockingIOError:
        _awaited.update(modules)
        return None


def _spawn(
    modules: Iterable[KernelModule], lock_descriptors: list[int]
) -> subprocess.Popen[bytes] | Literal[False]:
    """Start a compiler that inherits the lock, and return it, or False if none can start.

    It may outlive this process, so that short runs fill the cache too.
    """
    # In a frozen application, the executable is the user's program.
    if not sys.executable or getattr(sys, "frozen", False):
        return False
    command = [sys.executable, "-c", _PROGRAM, json.dumps(list(modules))]
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with contextlib.suppress(OSError):
        process = subprocess.Popen(
            command,
            env={**os.environ, "PYTHONPATH": python_path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=lock_descriptors,
        )
        log_compiling_once(" in the background, and loads more slowly for about a minute")
        return process
    return False


def main() -> None:
    """Compile the modules that the command line lists as JSON. The background process runs this."""
    for name, operations in json.loads(sys.argv[1]):
        load(KernelModule(name, tuple(operations)))
