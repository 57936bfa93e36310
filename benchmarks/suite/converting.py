"""Time `windows` on text, `convert` on a table, and the position ids of `Tokens`.

It needs about 12 GB of temporary space. Contenders take turns, each in a fresh process.
"""

from __future__ import annotations

import functools
import json
import statistics
import time
from collections.abc import Sequence

import numpy as np
from baselines.tokenizer import TOKENIZER, TOKENIZER_BATCH, load_batch_call
from baselines.writers import convert_with_tensorflow
from generating import tables
from measuring.commands import clear_output, run_python, tfbridge_command
from measuring.machine import inside_scratch_folder, scaled
from measuring.processes import in_new_process
from measuring.rounds import Figures, interleaved, ratios, spread

import tfbridge

TEXT_MB = 200
LENGTH = 2048
ROWS = 5_000_000
LOOP_ROWS = 100_000
MEMORY_ROUNDS = 3
WINDOWS = 40_000
MEAN_DOCUMENT_TOKENS = 300
EOS = 50256


def run(
    rounds: int = 5,
    only: Sequence[str] = ("text", "reader", "table", "memory", "positions"),
    contenders: Sequence[str] = ("parquet", "shuffled-parquet", "csv", "jsonl"),
    scale: float = 1,
) -> None:
    """Measure each part. `contenders` chooses what "table" compares with the TensorFlow loop."""
    parts = {
        "text": measure_text,
        "reader": measure_reader,
        "table": functools.partial(measure_table, contenders),
        "memory": measure_memory,
        "positions": measure_positions,
    }
    for part in only:
        with inside_scratch_folder():
            parts[part](rounds, scale)


def windows_command(path: str) -> list[str]:
    sizes = ["--seq-length", LENGTH, "--stride", LENGTH]
    return tfbridge_command("windows", path, "out", "--tokenizer", TOKENIZER, *sizes, "--json")


def convert_command(path: str, *flags: str) -> list[str]:
    return tfbridge_command("convert", path, "out/x", *flags, "--json")


def command_rate(command: list[str], unit: str) -> float:
    """Run a command, and return how many of `unit`, a key of its report, it made a second."""
    finished = run_python(command)
    return json.loads(finished.printed)[unit] / finished.seconds


def show_shares(title: str, rates: Figures) -> None:
    """Print each rate, and the first one's share of each other."""
    first, *others = rates
    print(f"{title} a second. {first}: {statistics.median(rates[first]):,.0f}")
    for other in others:
        share = spread(ratios(rates[first], rates[other]))
        print(f"  {other}: {statistics.median(rates[other]):,.0f}; {first} is {share} of that")


def tokenizer_rate(path: str, takes_ids: bool) -> float:
    """Return tokens a second from the library's fastest batch call, on documents in memory."""

    encode = load_batch_call()
    with open(path, encoding="utf-8") as lines:
        documents = [json.loads(line)["text"] for line in lines]
    texts = [text for text in documents if text.strip()]

    count = len(texts)  # An end token for each.
    started = time.perf_counter()
    for first in range(0, len(texts), TOKENIZER_BATCH):
        encodings = encode(texts[first : first + TOKENIZER_BATCH])
        if takes_ids:
            count += sum(len(encoding.ids) for encoding in encodings)
        else:
            count += sum(len(encoding) for encoding in encodings)
    return count / (time.perf_counter() - started)


def measure_text(rounds: int, scale: float) -> None:
    import tokenizers

    tables.write_text("text.jsonl", TEXT_MB * scale)
    trials = {
        "windows": lambda: command_rate(windows_command("text.jsonl"), "tokens"),
        "the batch call alone": lambda: in_new_process(tokenizer_rate, "text.jsonl", False),
        "the call and its ids": lambda: in_new_process(tokenizer_rate, "text.jsonl", True),
    }
    show_shares(f"tokenizers {tokenizers.__version__}, tokens", interleaved(trials, rounds))


def time_json_loop(path: str) -> float:
    started = time.perf_counter()
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            json.loads(line)
    return time.perf_counter() - started


def time_reader(path: str) -> float:
    """Return the seconds for all that `windows` does to JSON Lines before the tokenizer."""
    from tfbridge.tools.inputs.json_rows import JsonOptions
    from tfbridge.tools.windows.documents import Documents

    started = time.perf_counter()
    for _ in Documents(None, None, True).read_json_rows(path, JsonOptions()):
        pass
    return time.perf_counter() - started


def measure_reader(rounds: int, scale: float) -> None:
    tables.write_text("text.jsonl", TEXT_MB * scale)
    trials = {
        "reader": lambda: in_new_process(time_reader, "text.jsonl"),
        "loop": lambda: in_new_process(time_json_loop, "text.jsonl"),
    }
    seconds = interleaved(trials, 2 * rounds)
    ratio = spread(ratios(seconds["reader"], seconds["loop"]))
    print(f"The reader: {spread(seconds['reader'])} s; {ratio} times a json.loads loop")


def measure_table(contenders: Sequence[str], rounds: int, scale: float) -> None:
    rows = scaled(ROWS, scale, 5)
    loop_rows = scaled(LOOP_ROWS, scale)
    tables.write_parquet("part.parquet", loop_rows)
    if "parquet" in contenders or "shuffled-parquet" in contenders:
        tables.write_parquet("table.parquet", rows)
    if "csv" in contenders:
        tables.write_csv("table.csv", rows // 5)
    if "jsonl" in contenders:
        tables.write_json_lines("table.jsonl", rows // 5)
    commands = {
        "parquet": convert_command("table.parquet"),
        "shuffled-parquet": convert_command("table.parquet", "--shuffle"),
        "csv": convert_command("table.csv"),
        "jsonl": convert_command("table.jsonl"),
    }

    def loop_rate() -> float:
        clear_output()
        return loop_rows / in_new_process(convert_with_tensorflow, "part.parquet", "loop")

    trials = {"loop": loop_rate}
    for name in contenders:
        trials[name] = functools.partial(command_rate, commands[name], "records")
    rates = interleaved(trials, rounds)
    print(f"convert, rows a second. An Example loop: {statistics.median(rates['loop']):,.0f}")
    for name in contenders:
        ratio = spread(ratios(rates[name], rates["loop"]), ".1f")
        print(f"  {name}: {statistics.median(rates[name]):,.0f}; {ratio} times")


def measure_memory(rounds: int, scale: float) -> None:
    rows = scaled(ROWS // 5, scale, 5)
    tables.write_text("small.text.jsonl", TEXT_MB * scale / 5)
    tables.write_tenfold("small.text.jsonl", "large.text.jsonl")
    tables.write_json_lines("small.jsonl", rows // 5)
    tables.write_tenfold("small.jsonl", "large.jsonl")
    tables.write_csv("small.csv", rows // 5)
    tables.write_tenfold("small.csv", "large.csv", has_header=True)
    tables.write_parquet("small.parquet", rows)
    tables.write_parquet("large.parquet", 10 * rows)
    jobs = {
        "windows, JSON Lines": lambda stem: windows_command(f"{stem}.text.jsonl"),
        "convert, Parquet": lambda stem: convert_command(f"{stem}.parquet"),
        "convert, Parquet, shuffled": lambda stem: convert_command(f"{stem}.parquet", "--shuffle"),
        "convert, CSV": lambda stem: convert_command(f"{stem}.csv"),
        "convert, JSON Lines": lambda stem: convert_command(f"{stem}.jsonl"),
    }

    def describe_peak(command: list[str]) -> str:
        peaks = [run_python(command).private_mb for _ in range(min(rounds, MEMORY_ROUNDS))]
        return f"{spread(peaks, '.0f')} MB"

    for title, command_for in jobs.items():
        small = describe_peak(command_for("small"))
        large = describe_peak(command_for("large"))
        print(f"{title}: {small}, and {large} on ten times the input")


def tokens_rate(eos_id: int | None) -> float:
    recipe = tfbridge.Tokens(LENGTH, eos_id=eos_id)
    dataset = tfbridge.TFRecordShards("windows", transform=recipe, batch_size=32, shuffle=True)
    dataset.set_epoch(0)
    started = time.perf_counter()
    count = sum(batch["labels"].numel() for batch in dataset)
    return count / (time.perf_counter() - started)


def measure_positions(rounds: int, scale: float) -> None:
    rng = np.random.default_rng(0)
    count = scaled(WINDOWS, scale, 32) * LENGTH
    ids = (EOS ** rng.random(count, np.float32)).astype(np.uint16)
    ids[rng.integers(0, count, count // MEAN_DOCUMENT_TOKENS)] = EOS
    np.save("ids.npy", ids)
    tfbridge.write_windows("ids.npy", "windows", LENGTH, LENGTH)
    trials = {"position ids": lambda: tokens_rate(EOS), "without": lambda: tokens_rate(None)}
    interleaved(trials, 1)  # Loads the kernels, and fills the page cache.
    show_shares("Tokens, tokens", interleaved(trials, 5 * rounds))
