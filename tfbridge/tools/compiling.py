"""`tfbridge compile`: filling Numba's cache ahead of the first run."""

from __future__ import annotations

import time

from tfbridge.backends import compiling
from tfbridge.backends.selection import resolve_backend
from tfbridge.errors import ArgumentError
from tfbridge.tools.common import Report, progress


def compile_kernels() -> Report:
    """Compile every kernel that Numba's cache lacks, as for a container image.

    The kernels are for this processor model, unless NUMBA_CPU_NAME names another.

    Returns:
        A dict.

        `directory`: where they are kept.
        `processor`: the model that they are for.
        `seconds`: how long it took.
    """
    started = time.perf_counter()
    resolve_backend("numba")
    from tfbridge.backends.numba import jit

    if (directory := jit.cache_directory()) is None:
        raise ArgumentError("Numba cannot keep kernels. Set NUMBA_CACHE_DIR to a writable folder.")
    with progress("Compiling", len(compiling.EVERYTHING), " parts") as bar:
        for part in compiling.EVERYTHING:
            compiling.load(part)
            bar.update()
    seconds = time.perf_counter() - started
    return {"directory": directory, "processor": jit.processor(), "seconds": seconds}
