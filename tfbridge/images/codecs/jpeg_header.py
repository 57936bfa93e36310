"""What a JPEG's header says, read without decoding anything."""

from __future__ import annotations

import re
import struct
from typing import Any, NamedTuple

from tfbridge import limits
from tfbridge.errors import CorruptRecordError, UndecodableImage
from tfbridge.example.wire import Buffer

MAGIC = b"\xff\xd8\xff"
END = b"\xff\xd9"

_SEQUENTIAL_FRAMES = frozenset((0xC0, 0xC1))
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN, _INTERVAL, _JFIF, _ADOBE = 0xDA, 0xDD, 0xE0, 0xEE
# Any marker that starts a segment. Restart markers and 01 stand alone, and FF 00 is data.
_SEGMENT = re.compile(rb"\xff([\x02-\xcf\xd8-\xfe])(..)", re.DOTALL)
_END = re.compile(END)
_SEGMENT_START = re.compile(rb"\xff[\x02-\xcf\xd8-\xfe]")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_ARITHMETIC_FRAMES = range(0xC9, 0xD0)
_NOISE = bytes(n * 167 % 255 for n in range(1, 256))  # It has no FF, and so no marker.
_WHOLE_SPECTRUM = b"\x00\x3f\x00"
MAX_SAMPLES = 2**29  # TensorFlow's limit.


class Jpeg(NamedTuple):
    """A JPEG's bytes, and what its header says.

    `height_at` and `scan_at` are the offsets in `data` of the height and of the first scan's data.
    """

    data: Buffer
    height: int
    width: int
    components: int
    height_at: int
    scan_at: int
    has_adobe_marker: bool
    is_single_scan: bool
    restart_interval: int


def undecodable(problem: object) -> CorruptRecordError:
    """Return the error for an image that cannot be decoded. `problem` is what was found."""
    return UndecodableImage.of(
        f"expected a whole JPEG, PNG, GIF, BMP or WebP image, found {problem}.",
        "Replace the image or leave it out.",
    )


def read_jpeg(data: Buffer) -> Jpeg:
    """Parse a JPEG's header, up to the first scan.

    Flaws that TensorFlow passes over but that stop our decoder, or would hide a later warning about
    truncation, are mended in a copy.
    """
    position, frame_at, interval, is_sequential, has_adobe_marker = 2, 0, 0, False, False
    mends: list[tuple[int, int, bytes]] = []
    while True:
        segment = _SEGMENT.search(data, position)
        if segment is None:
            raise undecodable("a JPEG that is truncated within its header")
        if segment.start() > position:
            mends.append((position, segment.start(), b""))
        marker, start = segment[1][0], segment.end()
        position = start - 2 + int.from_bytes(segment[2], "big")
        if not start <= position < len(data):
            raise undecodable("a JPEG whose header is truncated or damaged")
        if marker == _SCAN:
            break
        content = data[start:position]
        if marker in _FRAMES and len(content) >= 6 and not frame_at:
            frame_at, is_sequential = start, marker in _SEQUENTIAL_FRAMES
        elif marker == _INTERVAL:
            interval = int.from_bytes(content, "big")
        elif marker == _ADOBE and len(content) >= 12 and content[:5] == b"Adobe":
            has_adobe_marker = True
        elif marker == _JFIF and len(content) > 5 and content[:5] == b"JFIF\0" and content[5] != 1:
            mends.append((start + 5, start + 6, b"\x01"))

    if not frame_at or position - start < 6:
        raise undecodable("a JPEG whose header is damaged")
    if is_sequential and data[position - 3 : position] != _WHOLE_SPECTRUM:
        mends.append((position - 3, position, _WHOLE_SPECTRUM))
    if mends:
        return read_jpeg(_mended(data, mends))
    # Checked here, as a decode that stops early would notice only for some crops.
    if data[-2:] != END and not _END.search(data, position):
        raise undecodable("a truncated JPEG")
    height, width, components = struct.unpack_from(">HHB", data, frame_at + 1)
    limits.require_pixels(height, width)
    if not 0 < height * width * components < MAX_SAMPLES:
        raise undecodable(f"a JPEG that claims {height} x {width} x {components} samples")
    is_single_scan = is_sequential and data[start] == components
    facts = frame_at + 1, position, has_adobe_marker, is_single_scan, interval
    return Jpeg(data, height, width, components, *facts)


def with_noise_at_end(jpeg: Jpeg) -> bytes | None:
    """A copy with more data after the last scan's, which only a scan that was cut would use.

    It is None under arithmetic coding, whose whole scans read past their end too.
    """
    data, start = bytes(jpeg.data), jpeg.scan_at
    if data[jpeg.height_at - 4] in _ARITHMETIC_FRAMES:
        return None
    while (marker := _SEGMENT_START.search(data, start)) and marker[0] != END:
        start = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
    if marker is None:
        raise undecodable("a truncated JPEG")
    scan = data[start : marker.start()].rstrip(b"\xff")
    # A scan that was cut just before a restart marker takes nothing until it gets that marker.
    restart = bytes((0xFF, 0xD0 + len(_RESTART.findall(scan)) % 8))
    return b"".join((data[:start], scan, _NOISE, restart, _NOISE, END))


class AlikeJpegs:
    """`read_jpeg` for images that mostly have one header, as a camera's do. Any thread may call it.

    Comparing a header is much quicker than parsing it, and both hold the GIL.
    """

    def __init__(self) -> None:
        self._latest: tuple[bytes, tuple[Any, ...]] = MAGIC, ()

    def __call__(self, data: Buffer) -> Jpeg:
        header, facts = self._latest
        if facts and bytes(data[: len(header)]) == header and data[len(header) :][-2:] == END:
            return Jpeg(data, *facts)
        jpeg = read_jpeg(data)
        if jpeg.data is data:  # Nothing was mended.
            self._latest = bytes(data[: jpeg.scan_at]), jpeg[1:]
        return jpeg


def _mended(data: Buffer, mends: list[tuple[int, int, bytes]]) -> memoryview:
    copy, kept_from = bytearray(), 0
    for start, end, replacement in mends:
        copy += data[kept_from:start]
        copy += replacement
        kept_from = end
    copy += data[kept_from:]
    return memoryview(copy)
