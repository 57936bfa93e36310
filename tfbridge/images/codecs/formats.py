"""Naming the format of an image file by its first bytes."""

from __future__ import annotations

_MAGICS = {b"\xff\xd8\xff": "JPEG", b"\x89PNG": "PNG", b"GIF8": "GIF"}


def image_format(value: bytes) -> str | None:
    """Return "JPEG", "PNG", "GIF", "WebP" or "BMP" by the first bytes of a value, or else None."""
    if value[:4] == b"RIFF" and value[8:12] == b"WEBP":
        return "WebP"
    if value[:2] == b"BM" and value[6:10] == bytes(4):  # A BMP's reserved bytes are zero.
        return "BMP"
    for magic, name in _MAGICS.items():
        if value.startswith(magic):
            return name
    return None
