"""Rewriting JPEGs without loss, with restart markers that let the loader decode only a crop."""

from __future__ import annotations

import io
import os
import shutil
import subprocess
from collections import Counter
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfbridge.arrays import Bytes
from tfbridge.errors import ArgumentError, CorruptRecordError
from tfbridge.images.codecs.decode import decode_image
from tfbridge.images.codecs.jpeg_header import END, read_jpeg

_MAX_GROWTH = 0.03
_BEST_TILE_WIDTH, _MIN_TILE_WIDTH = 32, 16
_MARKER_BYTES = 4  # With its padding, and the brightness that is stated afresh after it.
_TIMEOUT_SECONDS = 600

OUTCOMES = REWRITTEN, SUITABLE, TOO_LARGE, UNSUPPORTED, DAMAGED = (
    "rewritten",
    "already_suitable",
    "would_grow",
    "unsupported",
    "damaged",
)


class Versions(NamedTuple):
    """A JPEG, and the copies of it with restart markers that may take its place."""

    original: bytes
    rewritten: list[bytes]  # Checked, and the quickest to decode first.
    otherwise: str = TOO_LARGE  # Why the original stays, if it does.


class Rewriter:
    """Adds restart markers to JPEGs with jpegtran, and counts each of `OUTCOMES` in `outcomes`.

    `versions` may run on any thread. Call `chosen` in the images' order, so that the output is
    repeatable.
    """

    def __init__(self) -> None:
        program = shutil.which(os.environ.get("TFBRIDGE_JPEGTRAN") or "jpegtran")
        if program is None:
            raise _unavailable("was not found")
        Image.new("L", (8, 8)).save(sample := io.BytesIO(), "JPEG")
        # Or a broken installation would pass for a corpus of unsupported images.
        if (tried := _run(program, sample.getvalue(), 1)).returncode:
            said = tried.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise _unavailable(f"fails at {program} ({said})")
        self._program, self._allowance = program, 0.0
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))

    def versions(self, image: bytes) -> Versions:
        """Return a JPEG's copies with restart markers, or none and the reason.

        Markers are spaced ever wider, until a copy grows by at most 3% or no spacing is left to
        try. Each copy decodes to the original's pixels.
        """
        try:
            pixels, jpeg = decode_image(image), read_jpeg(image)
        except CorruptRecordError:
            return Versions(image, [], DAMAGED)
        header = bytes(jpeg.data[: jpeg.scan_at])
        # A multi-picture file points at its other pictures by offsets, which would move.
        if jpeg.components not in (1, 3) or b"MPF\0" in header:
            return Versions(image, [], UNSUPPORTED)
        trailer = bytes(jpeg.data[jpeg.scan_at :]).partition(END)[2]
        # Of a progressive file, for one, a baseline copy tells the unit.
        if not (layout := _layout(image) or _layout(self._transcoded(image, 0))):
            return Versions(image, [], UNSUPPORTED)
        intervals, units = restart_intervals(jpeg.width, layout.unit_width), layout.num_units
        if 0 < layout.tile_width <= max(intervals[0] * layout.unit_width, 2 * _BEST_TILE_WIDTH):
            return Versions(image, [], SUITABLE)

        rewritten: list[bytes] = []
        while intervals:
            version = self._transcoded(image, intervals[0]) + trailer
            made = _layout(version)
            if not (made and made.interval == intervals[0] and _shows(version, pixels)):
                return Versions(image, [], UNSUPPORTED)
            rewritten.append(version)
            excess = len(version) - len(image) * (1 + _MAX_GROWTH)
            if excess <= 0:
                break
            affordable = units / intervals[0] - excess / _MARKER_BYTES
            intervals = [own for own in intervals[1:] if units / own <= affordable]
        return Versions(image, rewritten)

    def chosen(self, versions: Versions) -> bytes:
        """Return the first copy that fits the limit on growth, or else the original, and count it.

        An image may grow by its own 3%, and by what earlier ones left unused of theirs.
        """
        original = versions.original
        self._allowance += _MAX_GROWTH * len(original)
        for version in versions.rewritten:
            # Spare bytes for the lengths around it in the record, which may each need one more.
            growth = len(version) - len(original) + 5
            if growth <= self._allowance:
                self._allowance -= growth
                self.outcomes[REWRITTEN] += 1
                return version
        self.outcomes[versions.otherwise] += 1
        return original

    def begin_file(self) -> None:
        """Forget unused growth, so that the limit holds for each file by itself."""
        self._allowance = 0.0

    def _transcoded(self, image: bytes, interval: int) -> bytes:
        """Return a baseline copy with a restart marker every `interval` MCUs, or with none for 0.

        It is empty if jpegtran fails, warns or hangs.
        """
        done = _run(self._program, image, interval)
        return b"" if done.returncode else done.stdout


def _run(program: str, image: bytes, interval: int) -> subprocess.CompletedProcess[bytes]:
    command = [program, "-copy", "all", "-optimize", "-restart", f"{interval}B"]
    try:
        return subprocess.run(
            command, input=image, capture_output=True, check=False, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 1, b"", b"no answer in %d s" % _TIMEOUT_SECONDS)


def _unavailable(problem: str) -> ArgumentError:
    return ArgumentError(
        f"adding restart markers needs the program jpegtran, which {problem}. Install it with "
        "`apt install libjpeg-turbo-progs`, `dnf install libjpeg-turbo-utils`, `brew install "
        "jpeg-turbo` or `conda install -c conda-forge libjpeg-turbo`. If it is not on the PATH, "
        "name it in TFBRIDGE_JPEGTRAN."
    )


class _Layout(NamedTuple):
    """A JPEG's MCUs, or units, and the number of them between restart markers."""

    unit_width: int
    per_row: int
    num_units: int
    interval: int

    @property
    def tile_width(self) -> int:
        """The pixels of a row from one marker to the next, or 0 unless markers form a grid."""
        fewer, more = sorted((self.interval, self.per_row))
        return fewer * self.unit_width if fewer and more % fewer == 0 else 0


def _layout(image: bytes) -> _Layout | None:
    """Return the layout of a JPEG that has a single scan, or else None."""
    try:
        jpeg = read_jpeg(image)
    except CorruptRecordError:
        return None
    samplings = jpeg.data[jpeg.height_at + 6 :][:9:3] if jpeg.components > 1 else b"\x11"
    width, height = (8 * max(own >> shift & 15 or 1 for own in samplings) for shift in (4, 0))
    per_row = -(-jpeg.width // width)
    layout = _Layout(width, per_row, per_row * -(-jpeg.height // height), jpeg.restart_interval)
    return layout if jpeg.is_single_scan else None


def restart_intervals(width: int, unit: int) -> list[int]:
    """Return the intervals to try, in MCUs that are `unit` wide, each of which divides a row.

    The one nearest to `_BEST_TILE_WIDTH` pixels comes first, and then the wider ones.
    """
    per_row = -(-width // unit)
    divisors = [n for n in range(1, per_row + 1) if per_row % n == 0]
    wide_enough = [n for n in divisors if n * unit >= _MIN_TILE_WIDTH] or divisors
    best = min(wide_enough, key=lambda n: abs(np.log(n * unit / _BEST_TILE_WIDTH)))
    return [n for n in divisors if n >= best]


def _shows(version: bytes, pixels: Bytes) -> bool:
    """Return whether a JPEG decodes to exactly these pixels."""
    try:
        return np.array_equal(decode_image(version), pixels)
    except CorruptRecordError:
        return False
