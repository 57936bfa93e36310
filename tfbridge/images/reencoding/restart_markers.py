"""Rewriting JPEGs without loss, with restart markers that let the loader decode only a crop.

A JPEG is stored as rows of MCUs (minimum coded units), which are small blocks of pixels. Decoding
can begin at any restart marker, and the interval is the number of MCUs between two markers. If it
divides a row, the markers cut the image into a grid of tiles.
"""

from __future__ import annotations

import io
import math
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
from tfbridge.images.codecs.jpeg_header import END, Jpeg, read_jpeg

# What can become of an image, as reports name it.
REWRITTEN = "rewritten"
ALREADY_SUITABLE = "already_suitable"
WOULD_GROW = "would_grow"
UNSUPPORTED = "unsupported"
DAMAGED = "damaged"
OUTCOMES = (REWRITTEN, ALREADY_SUITABLE, WOULD_GROW, UNSUPPORTED, DAMAGED)

_MAX_GROWTH = 0.03
_BEST_TILE_WIDTH = 32
_MIN_TILE_WIDTH = 16
_MARKER_BYTES = 4  # With its padding, and the brightness that is stated afresh after it.
_ENCLOSING_LENGTHS = 5  # The lengths around an image in its record may each need one more byte.
_TIMEOUT_SECONDS = 600

_BLOCK_SIDE = 8  # In pixels. An MCU is a whole number of blocks wide and high.
_HEIGHT_TO_SAMPLING_BYTES = 6  # In the frame header, up to the first component's sampling factors.
_COMPONENT_BYTES = 3
_MAX_COMPONENTS = 3


class Candidates(NamedTuple):
    """A JPEG, and the copies of it with restart markers that may take its place."""

    original: bytes
    rewritten: list[bytes]  # Checked, and the quickest to decode first.
    outcome_if_kept: str = WOULD_GROW


class Rewriter:
    """Adds restart markers to JPEGs with jpegtran, and counts each of `OUTCOMES` in `outcomes`.

    `make_candidates` may run on any thread. Call `choose` in the images' order, so that the output
    is repeatable.
    """

    def __init__(self) -> None:
        self._jpegtran = _find_jpegtran()
        self._growth_allowance = 0.0  # In bytes.
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))

    def make_candidates(self, image: bytes) -> Candidates:
        """Return a JPEG's copies with restart markers, or none and the reason.

        Markers are spaced ever wider, until a copy grows by at most 3% or no spacing is left to
        try. Each copy decodes to the original's pixels.
        """
        try:
            pixels = decode_image(image)
            jpeg = read_jpeg(image)
        except CorruptRecordError:
            return Candidates(image, [], DAMAGED)
        header = bytes(jpeg.data[: jpeg.scan_offset])
        # A multi-picture file points at its other images by offsets, which would move.
        if jpeg.components not in (1, 3) or b"MPF\0" in header:
            return Candidates(image, [], UNSUPPORTED)

        grid = _read_mcu_grid(image)
        if grid is None:  # It is progressive, for one. A baseline copy shows its MCUs.
            grid = _read_mcu_grid(self._transcode(image, 0))
        if grid is None:
            return Candidates(image, [], UNSUPPORTED)
        intervals = restart_intervals(jpeg.width, grid.mcu_width)
        if 0 < grid.tile_width <= max(intervals[0] * grid.mcu_width, 2 * _BEST_TILE_WIDTH):
            return Candidates(image, [], ALREADY_SUITABLE)

        _, _, trailer = bytes(jpeg.data[jpeg.scan_offset :]).partition(END)
        rewritten = []
        while intervals:
            interval, *wider_intervals = intervals
            copy = self._transcode(image, interval) + trailer
            if not _is_exact_copy(copy, interval, pixels):
                return Candidates(image, [], UNSUPPORTED)
            rewritten.append(copy)
            excess_bytes = len(copy) - len(image) * (1 + _MAX_GROWTH)
            if excess_bytes <= 0:
                break
            max_markers = grid.num_mcus / interval - excess_bytes / _MARKER_BYTES
            intervals = [wider for wider in wider_intervals if grid.num_mcus / wider <= max_markers]
        return Candidates(image, rewritten)

    def choose(self, candidates: Candidates) -> bytes:
        """Return the first copy that fits the limit on growth, or else the original, and count it.

        An image may grow by its own 3%, and by what earlier ones left unused of theirs.
        """
        original = candidates.original
        self._growth_allowance += _MAX_GROWTH * len(original)
        for copy in candidates.rewritten:
            growth = len(copy) - len(original) + _ENCLOSING_LENGTHS
            if growth <= self._growth_allowance:
                self._growth_allowance -= growth
                self.outcomes[REWRITTEN] += 1
                return copy
        self.outcomes[candidates.outcome_if_kept] += 1
        return original

    def begin_file(self) -> None:
        """Forget unused growth, so that the limit holds for each file by itself."""
        self._growth_allowance = 0.0

    def _transcode(self, image: bytes, interval: int) -> bytes:
        """Return a baseline copy with a restart marker every `interval` MCUs, or with none for 0.

        It is empty if jpegtran fails, warns or hangs.
        """
        result = _run_jpegtran(self._jpegtran, image, interval)
        if result.returncode:
            return b""
        return result.stdout


def _find_jpegtran() -> str:
    """Return the path of a jpegtran that works, or raise `ArgumentError`."""
    program = shutil.which(os.environ.get("TFBRIDGE_JPEGTRAN") or "jpegtran")
    if program is None:
        raise _jpegtran_error("was not found")
    # Without a trial, a broken installation would pass for a corpus of unsupported images.
    trial_image = io.BytesIO()
    Image.new("L", (8, 8)).save(trial_image, "JPEG")
    trial = _run_jpegtran(program, trial_image.getvalue(), 1)
    if trial.returncode:
        first_line = trial.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise _jpegtran_error(f"fails at {program} ({first_line})")
    return program


def _run_jpegtran(program: str, image: bytes, interval: int) -> subprocess.CompletedProcess[bytes]:
    command = [program, "-copy", "all", "-optimize", "-restart", f"{interval}B"]
    try:
        return subprocess.run(
            command, input=image, capture_output=True, check=False, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        message = b"no answer in %d s" % _TIMEOUT_SECONDS
        return subprocess.CompletedProcess(command, returncode=1, stdout=b"", stderr=message)


def _jpegtran_error(problem: str) -> ArgumentError:
    return ArgumentError(
        f"adding restart markers needs the program jpegtran, which {problem}. Install it with "
        "`apt install libjpeg-turbo-progs`, `dnf install libjpeg-turbo-utils`, `brew install "
        "jpeg-turbo` or `conda install -c conda-forge libjpeg-turbo`. If it is not on the PATH, "
        "name it in TFBRIDGE_JPEGTRAN."
    )


class _McuGrid(NamedTuple):
    """The MCUs of a JPEG, and its restart interval."""

    mcu_width: int
    mcus_per_row: int
    num_mcus: int
    interval: int

    @property
    def tile_width(self) -> int:
        """The pixels of a row from one marker to the next, or 0 unless markers form a grid."""
        smaller, larger = sorted((self.interval, self.mcus_per_row))
        if smaller == 0 or larger % smaller:
            return 0
        return smaller * self.mcu_width


def _read_mcu_grid(image: bytes) -> _McuGrid | None:
    """Return the MCUs of a JPEG that has a single scan, or else None."""
    try:
        jpeg = read_jpeg(image)
    except CorruptRecordError:
        return None
    mcu_width, mcu_height = _mcu_size(jpeg)
    if not jpeg.is_single_scan:
        return None
    mcus_per_row = math.ceil(jpeg.width / mcu_width)
    num_rows = math.ceil(jpeg.height / mcu_height)
    return _McuGrid(mcu_width, mcus_per_row, mcus_per_row * num_rows, jpeg.restart_interval)


def _mcu_size(jpeg: Jpeg) -> tuple[int, int]:
    """Return the width and height of an MCU, in pixels."""
    if jpeg.components <= 1:
        return _BLOCK_SIDE, _BLOCK_SIDE
    start = jpeg.height_offset + _HEIGHT_TO_SAMPLING_BYTES
    stop = start + _MAX_COMPONENTS * _COMPONENT_BYTES
    # Each byte has a component's blocks across in its high half, and down in its low half.
    factors = jpeg.data[start:stop:_COMPONENT_BYTES]
    blocks_across = max(factor >> 4 for factor in factors)
    blocks_down = max(factor & 0xF for factor in factors)
    return _BLOCK_SIDE * max(blocks_across, 1), _BLOCK_SIDE * max(blocks_down, 1)


def restart_intervals(width: int, mcu_width: int) -> list[int]:
    """Return the intervals to try for an image of this width, each of which divides a row.

    The one nearest to `_BEST_TILE_WIDTH` pixels comes first, and then the wider ones.
    """
    mcus_per_row = math.ceil(width / mcu_width)
    divisors = [number for number in range(1, mcus_per_row + 1) if mcus_per_row % number == 0]
    wide_enough = [interval for interval in divisors if interval * mcu_width >= _MIN_TILE_WIDTH]

    def distance_from_best(interval: int) -> float:
        return float(abs(np.log(interval * mcu_width / _BEST_TILE_WIDTH)))

    best = min(wide_enough or divisors, key=distance_from_best)
    return [interval for interval in divisors if interval >= best]


def _is_exact_copy(copy: bytes, interval: int, pixels: Bytes) -> bool:
    """Return whether a JPEG has this restart interval, and decodes to exactly these pixels."""
    grid = _read_mcu_grid(copy)
    if grid is None or grid.interval != interval:
        return False
    try:
        return np.array_equal(decode_image(copy), pixels)
    except CorruptRecordError:
        return False
