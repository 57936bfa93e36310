"""Time `packed()` on ids and on text, and measure its waste and what planning costs."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from baselines.tokenizer import TOKENIZER, TOKENIZER_BATCH, load_batch_call
from generating import documents
from generating.records import write_tokens
from measuring.batches import endless, records_per_second
from measuring.machine import (
    count_cores,
    peak_resident_mb,
    proportional_bytes,
    scaled,
    scratch_folder,
)
from measuring.processes import Child, in_lockstep
from measuring.rounds import interleaved, ratios, spread

import tfbridge

LENGTH = 2048
BATCH_SIZE = 8
DOCUMENTS = 200_000
TEXT_CHARACTERS = 30_000_000
PLANNED_RECORDS = 100_000_000
RANKS = 2
_WARM_UP_SECONDS = 0.3

Batches = Iterable[dict[str, Any]]


def run(
    rounds: int = 5,
    seconds: float = 2,
    only: Sequence[str] = ("ids", "text", "waste", "opening"),
    scale: float = 1,
) -> None:
    with scratch_folder() as scratch:
        if "ids" in only:
            measure_ids(scratch, scaled(DOCUMENTS, scale, 8), rounds, seconds)
        if "text" in only:
            median = documents.MEDIAN_TOKENS * documents.BYTES_PER_TOKEN
            size = scaled(TEXT_CHARACTERS, scale)
            measure_text("web pages", documents.write_texts(scratch / "web", size, median), rounds)
            books = documents.write_texts(scratch / "books", size, min(300_000, size / 50))
            measure_text("books", books, rounds)
        if "waste" in only:
            measure_waste(scratch, scaled(DOCUMENTS // 4, scale, 8))
        if "opening" in only:
            for count in PLANNED_RECORDS // 10, PLANNED_RECORDS:
                measure_opening(scratch / f"counted-{count}", scaled(count, scale), rounds)


def open_packed(
    files: list[str], split: bool = True, tokenizer: str | None = None, **options: Any
) -> tfbridge.TFRecordShards:
    recipe = tfbridge.Tokens(LENGTH, truncate=True, tokenizer=tokenizer)
    options = {"shuffle": True, "batch_size": BATCH_SIZE, **options}
    return tfbridge.TFRecordShards(files, transform=recipe, **options).packed(split)


def open_windows(files: list[str]) -> tfbridge.TFRecordShards:
    """Return ready-made windows. Without `eos_id` they are quicker, as they need no positions."""
    recipe = tfbridge.Tokens(LENGTH)
    return tfbridge.TFRecordShards(files, transform=recipe, batch_size=BATCH_SIZE, shuffle=True)


def open_grain(source: str, packer: str, files: list[str]) -> Batches:
    from baselines import grain_packers

    read = getattr(grain_packers, source)
    return grain_packers.batches(read, packer, files, LENGTH, BATCH_SIZE)


_batches: Batches = ()  # In a child, what it times.


def prepare(open_batches: Callable[[], Batches]) -> None:
    global _batches
    _batches = open_batches()


def token_rate(seconds: float) -> float:
    with contextlib.closing(endless(_batches)) as batches:
        return LENGTH * records_per_second(batches, seconds, _WARM_UP_SECONDS)


def total_rate(children: list[Child], seconds: float) -> float:
    """Return the tokens a second of some processes that run at once."""
    for child in children:
        child.submit(token_rate, seconds)
    return sum(child.result() for child in children)


def measure_ids(scratch: Path, count: int, rounds: int, seconds: float) -> None:
    lengths = documents.draw_lengths(np.random.default_rng(0), count)
    files = documents.write_ids(scratch / "ids", lengths)
    windows = write_tokens(scratch / "windows", lengths.sum() // LENGTH, LENGTH)
    ours = {
        "windows": functools.partial(open_windows, windows),
        "packed": functools.partial(open_packed, files),
        "packed, whole records": functools.partial(open_packed, files, False),
        "packed, streamed": functools.partial(open_packed, files, shuffle="stream"),
    }
    grain = {
        f"Grain's {packer}, {source.replace('_', ' ')}": functools.partial(
            open_grain, source, packer, files
        )
        for source in ("from_files", "from_memory")
        for packer in ("split", "first fit", "best fit")
    }
    with contextlib.ExitStack() as stack:
        trials = {}
        for name, open_batches in {**ours, **grain}.items():
            # Grain holds the GIL. So it gets a process for each core, which hand nothing on.
            num_processes = count_cores() if name in grain else 1
            children = [stack.enter_context(Child()) for _ in range(num_processes)]
            for child in children:
                child.call(prepare, open_batches)
            trials[name] = functools.partial(total_rate, children, seconds)
        rates = interleaved(trials, rounds)
    for name, values in rates.items():
        line = f"{name}: {spread([value / 1e6 for value in values], '.1f')} million tokens a second"
        if name in grain:
            same_job = "packed" if "split" in name else "packed, whole records"
            line += f"; ours is {spread(ratios(rates[same_job], values), '.1f')} times that"
        elif name != "windows":
            line += f", {spread(ratios(values, rates['windows']))} of windows"
        print(line)


def measure_text(name: str, files: list[str], rounds: int) -> None:
    import tokenizers

    encode = load_batch_call()
    texts = [record["text"][0].decode() for record in tfbridge.TFRecordShards(files)]

    def time_tokenizer() -> float:
        """Time the library's fastest batch call, on text in memory, without taking its ids."""
        started = time.perf_counter()
        for first in range(0, len(texts), TOKENIZER_BATCH):
            encode(texts[first : first + TOKENIZER_BATCH])
        return time.perf_counter() - started

    def time_epoch(dataset: tfbridge.TFRecordShards) -> float:
        started = time.perf_counter()
        for _ in dataset:
            pass
        return time.perf_counter() - started

    started = time.perf_counter()
    shuffled = open_packed(files, tokenizer=TOKENIZER)
    counting_seconds = time.perf_counter() - started
    in_order = open_packed(files, tokenizer=TOKENIZER, shuffle=False)
    trials = {
        "tokenizer": time_tokenizer,
        "shuffled": functools.partial(time_epoch, shuffled),
        "in order": functools.partial(time_epoch, in_order),
    }
    interleaved(trials, 1)  # Warms up.
    times = interleaved(trials, rounds)
    own_times = times.pop("tokenizer")
    rates = [shuffled.num_records * LENGTH / seconds / 1e6 for seconds in own_times]
    print(f"{name}, tokenizers {tokenizers.__version__}: {spread(rates)} million tokens a second")
    for order, values in times.items():
        print(f"  {order}: {spread(ratios(own_times, values))} of that")
    print(
        f"  the first opening, which counts: {counting_seconds / np.median(own_times):.1f} passes"
    )


def measure_waste(scratch: Path, count: int) -> None:
    for median, sigma in (100, 1.0), (300, 1.0), (300, 0.5), (600, 0.8):
        lengths = documents.draw_lengths(np.random.default_rng(0), count, median, sigma)
        lengths = np.minimum(lengths, LENGTH)
        files = documents.write_ids(scratch / f"waste-{median}-{sigma}", lengths)
        waste = 1 - lengths.sum() / (open_packed(files, split=False).num_records * LENGTH)
        padding = 1 - lengths.mean() / LENGTH
        print(f"median {median}, sigma {sigma}: {waste:.2%} padding, and {padding:.0%} unpacked")


def hold_plan(
    rank: int, ranks: int, files: list[str], split: bool, tokenizer: str | None
) -> Iterator[tuple[float, int, float] | None]:
    """Open a dataset, and last yield its seconds, bytes and peak MB. A yield is a barrier."""
    open_packed(files[-1:], split, tokenizer)  # Loads the code and the kernels.
    yield None
    before = proportional_bytes()
    peak_before = peak_resident_mb()
    yield None
    started = time.perf_counter()
    dataset = open_packed(files, split, tokenizer, rank=rank, world_size=ranks)
    seconds = time.perf_counter() - started
    peak = peak_resident_mb() - peak_before
    for array in dataset._pipeline.source.plan._arrays._arrays.values():
        array.sum()  # Shared pages count once they are touched.
    yield None
    yield seconds, proportional_bytes() - before, peak


def measure_opening(directory: Path, count: int, rounds: int) -> None:
    recipes = [tfbridge.Tokens(LENGTH), tfbridge.Tokens(LENGTH, tokenizer=TOKENIZER)]
    files = documents.write_counted_shards(directory, count, recipes)
    kinds = {"ids": (True, None), "whole records": (False, None), "text": (True, TOKENIZER)}
    trials = {
        name: lambda kind=kind: in_lockstep(hold_plan, RANKS, files, *kind)[-1]
        for name, kind in kinds.items()
    }
    for name, results in interleaved(trials, rounds).items():
        seconds, sizes, peaks = np.array(results).transpose(2, 0, 1)
        print(
            f"{count:,} records, {name}: {RANKS} ranks open in {spread(seconds.max(axis=1))} s, "
            f"and hold {spread(sizes.sum(axis=1) / count, '.1f')} bytes a record. A rank's peak "
            f"grows by {peaks.max():.0f} MB"
        )
