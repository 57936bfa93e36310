"""`tfbridge compile`: filling Numba's cache ahead of the first run."""

from __future__ import annotations

import time

from tfbridge.backends import compiling
from tfbridge.backends.selection import RECORD_KERNELS, resolve_backend
from tfbridge.errors import ArgumentError
from tfbridge.images.augment.protocols import AUGMENT_KERNELS
from tfbridge.images.codecs.loading import JPEG_KERNELS, PNG_KERNELS
from tfbridge.images.imagenet.protocols import IMAGENET_KERNELS
from tfbridge.images.resizing.loading import LANCZOS_KERNELS
from tfbridge.text.packing.fragments import PACKING_KERNELS
from tfbridge.text.positions import POSITION_KERNELS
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
    resolve_backend("numba")  # It raises a helpful error if the import below would fail.
    from tfbridge.backends.numba import jit

    directory = jit.cache_directory()
    if directory is None:
        raise ArgumentError("Numba cannot keep kernels. Set NUMBA_CACHE_DIR to a writable folder.")
    all_kernels = [
        *RECORD_KERNELS,
        POSITION_KERNELS,
        PACKING_KERNELS,
        PNG_KERNELS,
        JPEG_KERNELS,
        IMAGENET_KERNELS,
        LANCZOS_KERNELS,
        AUGMENT_KERNELS,
    ]
    with progress("Compiling", len(all_kernels), " parts") as bar:
        for kernels in all_kernels:
            compiling.load(kernels.numba_module)
            bar.update()
    seconds = time.perf_counter() - started
    return {"directory": directory, "processor": jit.processor(), "seconds": seconds}
