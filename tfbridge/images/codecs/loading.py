"""Loading a backend's image decoders."""

from __future__ import annotations

import functools
from typing import cast

from tfbridge.backends.selection import Backend, Kernels
from tfbridge.features.fields import ImageCodecs
from tfbridge.images.codecs.decode import decode_as, decode_with
from tfbridge.images.codecs.ordinary_jpegs import JpegDecoder

JPEG_KERNELS = Kernels("images.codecs.jpeg_kernels.decoder")
PNG_KERNELS = Kernels("images.codecs.png_kernel")


def load_codecs(backend: Backend, with_png_kernel: bool = False) -> ImageCodecs:
    """Return the functions with which the leaves of a record decode images."""
    preferred = None
    if backend.name == "tensorflow":
        from tfbridge.images.codecs import tensorflow_decoder  # It starts TensorFlow.

        preferred = tensorflow_decoder.decode
    png_kernel = backend.load(PNG_KERNELS) if with_png_kernel else None
    return ImageCodecs(
        decode=functools.partial(decode_with, preferred=preferred),
        decode_as=functools.partial(decode_as, preferred=preferred),
        decode_pngs=png_kernel.decode_batch if png_kernel else None,
    )


def load_jpeg_decoder(backend: Backend) -> JpegDecoder | None:
    """Return the backend's own decoder of ordinary JPEGs, or None. Only Numba has one."""
    return cast("JpegDecoder | None", backend.load(JPEG_KERNELS))
