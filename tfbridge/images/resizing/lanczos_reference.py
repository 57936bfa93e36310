"""The reference for resizing a colour image with Lanczos3."""

from __future__ import annotations

from tfbridge.arrays import Bytes
from tfbridge.images.resizing.filters import resized


def resize(rgba: Bytes, out: Bytes) -> None:
    """Fill the first three channels of `out`, which has three or four, from an RGBA image."""
    colours, size = rgba[..., :3], (out.shape[0], out.shape[1])
    out[..., :3] = colours if rgba.shape[:2] == size else resized(colours, size, "lanczos3")
