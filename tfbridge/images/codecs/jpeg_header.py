"""Parsing a JPEG's header, without decoding any pixels.

A header is a series of segments. Each is FF, a marker, a length of two bytes that counts itself,
and the content. The header ends with the segment that starts the first scan.
"""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

from tfbridge import limits
from tfbridge.errors import CorruptRecordError, UndecodableImage
from tfbridge.example.wire import Buffer

MAGIC = b"\xff\xd8\xff"
END = b"\xff\xd9"
MAX_SAMPLES = 2**29  # TensorFlow's limit.

# Markers. C4, C8 and CC are in the range of the frames, but are other segments.
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES = frozenset((0xC0, 0xC1))
_ARITHMETIC_FRAMES = range(0xC9, 0xD0)
_FIRST_RESTART = 0xD0
_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD
_JFIF = 0xE0
_ADOBE = 0xEE

# Any marker that starts a segment. Restart markers and 01 stand alone, and FF 00 is data.
_SEGMENT_PATTERN = re.compile(rb"\xff([\x02-\xcf\xd8-\xfe])(..)", re.DOTALL)
_MARKER_PATTERN = re.compile(rb"\xff[\x02-\xcf\xd8-\xfe]")
_RESTART_PATTERN = re.compile(rb"\xff[\xd0-\xd7]")
_END_PATTERN = re.compile(END)

_MIN_FRAME_BYTES = 6  # The precision, height, width and number of components.
_MIN_SCAN_HEADER_BYTES = 6
_MIN_ADOBE_BYTES = 12
_JFIF_VERSION = 5  # The offset of the major version in its segment, which must be 1.
_MARKER_TO_HEIGHT = 4  # In a frame's segment, the length and the precision lie between them.
# The end of a scan's header that says: coefficients 0 to 63, without successive approximation.
_WHOLE_SPECTRUM = b"\x00\x3f\x00"
_NOISE = bytes(i * 167 % 255 for i in range(1, 256))  # It has no FF, and so no marker.

_Repair = tuple[int, int, bytes]  # A start, an end, and what replaces the bytes between them.


class Jpeg(NamedTuple):
    """A JPEG's bytes, and what its header says.

    `height_offset` and `scan_offset` say where in `data` the height and the first scan's data are.
    """

    data: Buffer
    height: int
    width: int
    components: int
    height_offset: int
    scan_offset: int
    has_adobe_marker: bool
    is_single_scan: bool
    restart_interval: int

    @property
    def is_cmyk(self) -> bool:
        return self.components == 4


def undecodable_error(problem: object) -> CorruptRecordError:
    """Return the error for an image that cannot be decoded. `problem` is what was found."""
    return UndecodableImage.of(
        f"expected a whole JPEG, PNG, GIF, BMP or WebP image, found {problem}.",
        "Replace the image or leave it out.",
    )


def read_jpeg(data: Buffer) -> Jpeg:
    """Parse a JPEG's header, up to the first scan.

    Some flaws that TensorFlow ignores would stop our decoder, or hide its later warning about
    truncation. Those are repaired in a copy, which the result then holds.
    """
    position = 2  # After the marker that starts the image.
    frame_start = 0
    restart_interval = 0
    is_sequential = False
    has_adobe_marker = False
    repairs: list[_Repair] = []
    while True:
        segment = _SEGMENT_PATTERN.search(data, position)
        if segment is None:
            raise undecodable_error("a JPEG that is truncated within its header")
        if segment.start() > position:  # Stray bytes between two segments.
            repairs.append((position, segment.start(), b""))
        marker = segment[1][0]
        start = segment.end()
        position = start - 2 + int.from_bytes(segment[2], "big")
        if not start <= position < len(data):
            raise undecodable_error("a JPEG whose header is truncated or damaged")
        if marker == _SCAN:
            break
        content = data[start:position]
        if marker in _FRAMES and len(content) >= _MIN_FRAME_BYTES and not frame_start:
            frame_start = start
            is_sequential = marker in _SEQUENTIAL_FRAMES
        elif marker == _RESTART_INTERVAL:
            restart_interval = int.from_bytes(content, "big")
        elif marker == _ADOBE and len(content) >= _MIN_ADOBE_BYTES and content[:5] == b"Adobe":
            has_adobe_marker = True
        elif (
            marker == _JFIF
            and len(content) > _JFIF_VERSION
            and content[:5] == b"JFIF\0"
            and content[_JFIF_VERSION] != 1
        ):
            repairs.append((start + _JFIF_VERSION, start + _JFIF_VERSION + 1, b"\x01"))

    # Here the scan's header is from `start` to `position`.
    if not frame_start or position - start < _MIN_SCAN_HEADER_BYTES:
        raise undecodable_error("a JPEG whose header is damaged")
    if is_sequential and data[position - 3 : position] != _WHOLE_SPECTRUM:
        repairs.append((position - 3, position, _WHOLE_SPECTRUM))
    if repairs:
        return read_jpeg(_apply_repairs(data, repairs))
    # Checked here, as a decode that stops early would notice only for some crops.
    if data[-2:] != END and not _END_PATTERN.search(data, position):
        raise undecodable_error("a truncated JPEG")
    height_offset = frame_start + 1
    height, width, components = struct.unpack_from(">HHB", data, height_offset)
    limits.require_pixels(height, width)
    if not 0 < height * width * components < MAX_SAMPLES:
        raise undecodable_error(f"a JPEG that claims {height} x {width} x {components} samples")
    is_single_scan = is_sequential and data[start] == components
    return Jpeg(
        data,
        height,
        width,
        components,
        height_offset,
        position,
        has_adobe_marker,
        is_single_scan,
        restart_interval,
    )


def with_noise_at_end(jpeg: Jpeg) -> bytes | None:
    """Return a copy with noise after the last scan's data, which only a truncated scan would use.

    Return None under arithmetic coding, whose whole scans read past their end too.
    """
    data = bytes(jpeg.data)
    if data[jpeg.height_offset - _MARKER_TO_HEIGHT] in _ARITHMETIC_FRAMES:
        return None
    scan_start = jpeg.scan_offset
    while True:  # The last scan's data is between the last segment and the end marker.
        marker = _MARKER_PATTERN.search(data, scan_start)
        if marker is None:
            raise undecodable_error("a truncated JPEG")
        if marker[0] == END:
            break
        segment_length = int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        scan_start = marker.end() + segment_length
    scan = data[scan_start : marker.start()].rstrip(b"\xff")
    # A scan that was cut just before a restart marker takes nothing until it gets that marker.
    num_restarts = len(_RESTART_PATTERN.findall(scan))
    next_restart = bytes((0xFF, _FIRST_RESTART + num_restarts % 8))
    return b"".join((data[:scan_start], scan, _NOISE, next_restart, _NOISE, END))


class CachingJpegReader:
    """Does what `read_jpeg` does, but remembers the latest header. Any thread may call it.

    A camera's images mostly have one header. Comparing it is much quicker than parsing it, and
    both hold the GIL.
    """

    def __init__(self) -> None:
        # The latest header's bytes, and the fields of its `Jpeg` after `data`. They are one tuple,
        # so that threads replace both at once.
        self._latest: tuple[bytes, tuple[int, int, int, int, int, bool, bool, int]] | None = None

    def __call__(self, data: Buffer) -> Jpeg:
        if self._latest is not None:
            header, fields = self._latest
            if bytes(data[: len(header)]) == header and data[len(header) :][-2:] == END:
                return Jpeg(data, *fields)
        jpeg = read_jpeg(data)
        if jpeg.data is data:  # Nothing was repaired.
            self._latest = bytes(data[: jpeg.scan_offset]), jpeg[1:]
        return jpeg


def _apply_repairs(data: Buffer, repairs: list[_Repair]) -> memoryview:
    """Return a copy of `data` with the repairs, which are in order."""
    repaired = bytearray()
    copied_up_to = 0
    for start, end, replacement in repairs:
        repaired += data[copied_up_to:start]
        repaired += replacement
        copied_up_to = end
    repaired += data[copied_up_to:]
    return memoryview(repaired)
