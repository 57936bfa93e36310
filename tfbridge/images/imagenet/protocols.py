"""What a backend's kernels for `ImageNet` do. Every backend gives the same pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

from tfbridge.arrays import Array, Bytes, Floats, Ints, Mask, UInts
from tfbridge.backends.selection import Backend, Kernels
from tfbridge.images.codecs.decode import PreferredDecoder
from tfbridge.images.codecs.ordinary_jpegs import JpegDecoder

IMAGENET_KERNELS = Kernels(
    "images.imagenet.kernels", "images.imagenet.reference", "images.imagenet.tensorflow_ops"
)


class CropSpec(NamedTuple):
    """How an output is made from an image.

    The image is cropped, the crop is flipped and resized, and the square that starts at `keep_top`
    and `keep_left` is kept.
    """

    top: int
    left: int
    height: int
    width: int
    flip: bool
    resized_height: int
    resized_width: int
    keep_top: int
    keep_left: int


class PixelFormat(NamedTuple):
    """The size, layout, dtype and normalisation of output images. `planar` means CHW."""

    side: int
    planar: bool
    dtype: str
    mean: Floats
    std: Floats


class ImageNetKernels(Protocol):
    """A backend's module that samples crops and renders images."""

    jpegs: JpegDecoder | None
    render_jpegs: Callable[..., Mask] | None  # Decodes and renders many images in one call.
    decode: PreferredDecoder | None  # Only TensorFlow has one.

    def sample_crops(self, sizes: Ints, boxes: Floats, box_bounds: Ints, seeds: UInts) -> Ints:
        """Return a random crop (top, left, height, width) for each height and width in `sizes`.

        Image i has the object boxes from `box_bounds[i]` to `box_bounds[i + 1]`.
        """

    def render(self, rgba: Bytes, crop: Ints, pixel_format: PixelFormat, out: Array) -> None:
        """Write the normalised crop of an [H, W, 4] image into one image of a batch.

        `crop` has the fields of `CropSpec`. It may reach outside the image, as long as the pixels
        that the result depends on do not.
        """


def load_imagenet_kernels(backend: Backend) -> ImageNetKernels:
    """Return the backend's module for cropping and rendering images."""
    return cast(ImageNetKernels, backend.load(IMAGENET_KERNELS))
