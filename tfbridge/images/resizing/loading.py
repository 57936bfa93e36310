"""Loading a backend's function for Lanczos resizing."""

from __future__ import annotations

from collections.abc import Callable

from tfbridge.arrays import Bytes
from tfbridge.backends.selection import Backend, Kernels

LANCZOS_KERNELS = Kernels("images.resizing.lanczos_kernel", "images.resizing.lanczos_reference")

# Resizes an RGBA image into the first three channels of an output, which has three or four.
Resize = Callable[[Bytes, Bytes], None]


def load_lanczos(backend: Backend) -> Resize:
    """Return the backend's function that resizes a colour image."""
    resize: Resize = backend.load(LANCZOS_KERNELS).resize
    return resize
