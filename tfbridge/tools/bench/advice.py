"""Advice on speeding up the slowest stage of loading. It leaves out whatever is done already."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfbridge.errors import CorruptRecordError
from tfbridge.example.decode import decode_example
from tfbridge.host import counters
from tfbridge.images.codecs.jpeg_header import MAGIC, Jpeg, read_jpeg
from tfbridge.records.format.reading import read_records

_RECORDS_SAMPLED = 16
_MAX_SMALL_SIDE = 320  # Resizing gains little for an image whose short side is no longer.
_STAGES_WITH_KERNELS = (counters.CRC, counters.PARSE, counters.DECODE, counters.TRANSFORM)


class Situation(NamedTuple):
    """How the stages were timed, and a sample of the JPEGs that were decoded."""

    backend: str
    shuffle: str
    has_recipe: bool
    runs_user_code: bool
    jpegs: Sequence[Jpeg]


def advice_for(stage: str, situation: Situation) -> str:
    """Return the sentences that say how to make a stage faster."""
    return " ".join(_sentences(stage, situation))


def _sentences(stage: str, situation: Situation) -> Iterator[str]:
    if stage in _STAGES_WITH_KERNELS and situation.backend != "numba":
        yield "Use the numba backend."

    if stage == counters.READ:
        if situation.shuffle == "global":
            yield 'On slow storage, use shuffle="stream".'
        yield "If the data fits in memory, use cache=. Otherwise use faster storage."
    elif stage == counters.CRC:
        yield "More cores help."
    elif stage == counters.PARSE:
        if not situation.has_recipe:
            yield "Name only the features that you need."
        yield "More cores help."
    elif stage == counters.DECODE:
        yield from _jpeg_sentences(situation.jpegs)
        yield "Give each rank more cores."
    elif stage == counters.TRANSFORM:
        yield "Ask for smaller output, or give each rank more cores."
    elif stage == counters.HAND_OVER:
        if not situation.runs_user_code:
            yield "Use larger batches."
        if not situation.has_recipe:
            yield "Read fewer features."
        if situation.runs_user_code:
            yield "It includes your own Python code, which workers can share."
        if situation.runs_user_code and situation.has_recipe:
            yield "Replace the first Python step with one that Images knows, or move it later."
    elif stage == counters.MAP_BATCHES:
        yield "Add workers, or pass on_threads=True if the function draws no random numbers."


def _jpeg_sentences(jpegs: Sequence[Jpeg]) -> Iterator[str]:
    half = len(jpegs) / 2
    num_without_markers = sum(jpeg.restart_interval == 0 for jpeg in jpegs)
    if num_without_markers > half:
        yield "JPEGs decode faster after `tfbridge optimize`."
    num_large = sum(min(jpeg.height, jpeg.width) > _MAX_SMALL_SIDE for jpeg in jpegs)
    if num_large > half:
        yield "The lossy `tfbridge optimize --short-side 256` gains much."


def sample_jpegs(files: Sequence[str], key: str | None) -> list[Jpeg]:
    """Return the JPEGs that the first records hold under a key."""
    if not key:
        return []
    jpegs = []
    with contextlib.suppress(CorruptRecordError):  # Loading reports that, with its place.
        for record in itertools.islice(read_records(files), _RECORDS_SAMPLED):
            values = decode_example(record).get(key)
            if isinstance(values, list):
                jpegs += [read_jpeg(value) for value in values if value.startswith(MAGIC)]
    return jpegs
