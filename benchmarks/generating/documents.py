"""Write documents to pack, with lengths that are log-normal, as those of web pages are."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pyarrow.parquet

import tfbridge
from generating.records import NUM_SHARDS, draw_token_ids
from generating.tables import library_sources

MEDIAN_TOKENS = 300
SIGMA = 1.0  # The mean is then about 500 tokens, which is that of C4.
BYTES_PER_TOKEN = 4.3  # Of English, under GPT-2's tokenizer.
_RECORDS_PER_SHARD = 400_000


def draw_lengths(
    rng: np.random.Generator, count: int, median: float = MEDIAN_TOKENS, sigma: float = SIGMA
) -> np.ndarray:
    return rng.lognormal(np.log(median), sigma, count).astype(np.int64) + 1


def write_ids(directory: Path, lengths: np.ndarray) -> list[str]:
    """Write a record of ids for each length, and return the shards' paths."""
    ids = draw_token_ids(np.random.default_rng(0), lengths.sum()).astype(np.int64)
    column = pyarrow.LargeListArray.from_arrays(np.cumsum([0, *lengths]), ids)
    table = f"{directory}.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": column}), table)
    return tfbridge.write_records(table, directory / "part", num_shards=NUM_SHARDS)["files"]


def write_texts(directory: Path, num_characters: int, median_characters: float) -> list[str]:
    """Write real text that every machine has, Python's library, as documents. Return the paths."""
    text = "".join(source.read_text("utf-8", "ignore") for source in library_sources())
    text = (text * -(-num_characters // len(text)))[:num_characters]
    count = int(num_characters / median_characters) + 1
    starts = np.cumsum([0, *draw_lengths(np.random.default_rng(0), count, median_characters)])
    starts = starts[starts < len(text)].tolist()
    rows = [{"text": text[start:stop]} for start, stop in zip(starts, [*starts[1:], None])]
    return tfbridge.write_records(rows, directory / "part", num_shards=NUM_SHARDS)["files"]


def write_counted_shards(directory: Path, count: int, recipes: list[tfbridge.Tokens]) -> list[str]:
    """Write shards of `count` empty records, and generated token counts for each recipe.

    Return the shards' paths. They can be opened and planned, but their rows cannot be read.
    """
    from tfbridge.backends.selection import Backend
    from tfbridge.pipeline.recipe import RecipeContext, build_decoding
    from tfbridge.records.sources.catalog import Catalog
    from tfbridge.text.packing.count_store import CountStore

    directory.mkdir()
    with tfbridge.RecordWriter(directory / "one") as writer:
        writer.write({})
    frame = (directory / "one").read_bytes()
    paths = []
    for first in range(0, count, _RECORDS_PER_SHARD):
        paths.append(str(directory / f"part-{first}"))
        Path(paths[-1]).write_bytes(frame * min(count - first, _RECORDS_PER_SHARD))

    catalog = Catalog(paths)
    rng = np.random.default_rng(0)
    for recipe in recipes:
        backend = Backend("python")
        decoder = build_decoding(recipe, RecipeContext(lambda: catalog, backend)).decoder
        draw_counts = _draw_text_counts if decoder.tokenizer else _draw_id_counts
        store = CountStore(catalog, decoder, backend)
        store.save(
            catalog.shards, lambda shard, draw=draw_counts: draw(rng, shard.size // len(frame))
        )
    return paths


def _draw_id_counts(rng: np.random.Generator, count: int) -> object:
    from tfbridge.text.packing.counts import TokenCounts

    return TokenCounts(draw_lengths(rng, count))


def _draw_text_counts(rng: np.random.Generator, count: int) -> object:
    """Draw counts, with the segments that text of those lengths would have."""
    from tfbridge.arrays import run_items
    from tfbridge.text.packing.counts import RECORD_SHIFT, TokenCounts
    from tfbridge.text.packing.segments import SEGMENT_TOKENS

    lengths = draw_lengths(rng, count)
    num_segments = -(-lengths // SEGMENT_TOKENS)
    num_segments[num_segments < 2] = 0
    records = np.arange(count).repeat(num_segments)
    numbers = run_items(np.ones(count), num_segments)  # From 1, in each record.
    ends = lengths[records] * numbers // num_segments[records]
    return TokenCounts(lengths, (records << RECORD_SHIFT) + ends, ends * BYTES_PER_TOKEN)
