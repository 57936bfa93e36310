"""The reference for resizing a colour image with Lanczos3, in NumPy."""

from __future__ import annotations

from tfbridge.arrays import Bytes
from tfbridge.images.resizing.filters import resize_array


def resize(rgba: Bytes, out: Bytes) -> None:
    """Resize an RGBA image into the first three channels of `out`, which has three or four."""
    rgb = rgba[..., :3]
    height, width, _ = out.shape
    if rgba.shape[:2] != (height, width):
        rgb = resize_array(rgb, (height, width), "lanczos3")
    out[..., :3] = rgb
