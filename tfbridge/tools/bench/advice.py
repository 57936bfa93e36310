"""What to change where a stage is the bottleneck, leaving out whatever is so already."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tfbridge.errors import CorruptRecordError
from tfbridge.example.decode import decode_example
from tfbridge.images.codecs.jpeg_header import MAGIC, Jpeg, read_jpeg
from tfbridge.records.format.reading import read_records
from tfbridge.tools.bench import timing

_SAMPLE, _SMALL_SIDE = 16, 320


class Situation(NamedTuple):
    """How the stages were timed, and a sample of the JPEGs that were decoded."""

    backend: str
    shuffle: str
    has_recipe: bool
    runs_user_code: bool
    jpegs: Sequence[Jpeg]


def advice_for(stage: str, now: Situation) -> str:
    """Return the sentences that say how to make a stage faster."""
    numba = now.backend != "numba", "Use the numba backend."
    is_plain = 2 * sum(own.restart_interval > 0 for own in now.jpegs) < len(now.jpegs)
    is_large = 2 * sum(min(own.height, own.width) > _SMALL_SIDE for own in now.jpegs) > len(
        now.jpegs
    )
    options = {
        timing.READ: [
            (now.shuffle == "global", 'On slow storage, use shuffle="stream".'),
            (True, "If the data fits in memory, use cache=. Otherwise use faster storage."),
        ],
        timing.CRC: [numba, (True, "More cores help.")],
        timing.PARSE: [
            numba,
            (not now.has_recipe, "Name only the features that you need."),
            (True, "More cores help."),
        ],
        timing.DECODE: [
            numba,
            (is_plain, "JPEGs decode faster after `tfbridge optimize`."),
            (is_large, "The lossy `tfbridge optimize --short-side 256` gains much."),
            (True, "Give each rank more cores."),
        ],
        timing.TRANSFORM: [numba, (True, "Ask for smaller output, or give each rank more cores.")],
        timing.HAND_OVER: [
            (not now.runs_user_code, "Use larger batches."),
            (not now.has_recipe, "Read fewer features."),
            (
                now.runs_user_code,
                "It includes the transform's Python steps. Replace the first of them with one "
                "that Images knows, move it later, or add workers.",
            ),
        ],
    }
    return " ".join(sentence for applies, sentence in options[stage] if applies)


def sampled_jpegs(files: Sequence[str], key: str | None) -> list[Jpeg]:
    """Return the JPEGs that the first records hold under a key."""
    jpegs = []
    with contextlib.suppress(CorruptRecordError):  # Loading reports that, with its place.
        for record in itertools.islice(read_records(files), _SAMPLE) if key else ():
            images: Any = decode_example(record).get(key or "")
            images = images if isinstance(images, list) else []
            jpegs += [read_jpeg(own) for own in images if own[:3] == MAGIC]
    return jpegs
