"""Time `windows` on text, `convert` on a table, and the position ids of `Tokens`.

    python benchmarks/converting.py [text] [reader] [table] [memory] [positions]

It needs about 12 GB of temporary space. Contenders take turns, each in a fresh process.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import os
import shutil
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from rounds import apart, interleaved, spread
from tools import run

import tfbridge

TOKENIZER, LENGTH = "openai-community/gpt2", 2048
DOCUMENT_LINES, TOKENIZER_BATCH = 100, 1000
ROWS, BASELINE_ROWS, GROUP_ROWS = 5_000_000, 100_000, 250_000
WINDOWS, MEAN_DOCUMENT, EOS = 40_000, 300, 50256


def write_text(path: str, megabytes: int) -> None:
    """JSON Lines of Python's own library, in documents of about 4 KB: real text that all have.

    Each document gets a typographic apostrophe, because few real corpora are plain ASCII.
    """
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(own for own in root.rglob("*.py") if "site-packages" not in own.parts)
    with open(path, "w", encoding="utf-8") as corpus:
        for file in itertools.cycle(files):
            lines = file.read_text("utf-8", "ignore").splitlines(keepends=True)
            for first in range(0, len(lines), DOCUMENT_LINES):
                text = "".join(lines[first : first + DOCUMENT_LINES])
                print(json.dumps({"text": f"{text}\u2019"}, ensure_ascii=False), file=corpus)
            if corpus.tell() > megabytes * 1e6:
                return


def tokenizers_rate(path: str, takes_ids: bool) -> float:
    """Tokens a second from the library's fastest batch call, on documents that are in memory."""
    import tokenizers

    model = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
    model = model.compile() if hasattr(model, "compile") else model
    encode = getattr(model, "encode_batch_fast", model.encode_batch)
    with open(path, encoding="utf-8") as lines:
        texts = [text for line in lines if (text := json.loads(line)["text"]).strip()]
    started, count = time.perf_counter(), len(texts)  # With an end token for each.
    for first in range(0, len(texts), TOKENIZER_BATCH):
        encodings = encode(texts[first : first + TOKENIZER_BATCH], add_special_tokens=False)
        count += sum(len(own.ids if takes_ids else own) for own in encodings)
    return count / (time.perf_counter() - started)


def windows_command(path: str) -> list[Any]:
    sizes = "--seq-length", LENGTH, "--stride", LENGTH
    return ["-m", "tfbridge", "windows", path, "out", "--tokenizer", TOKENIZER, *sizes, "--json"]


def windows_rate(path: str) -> float:
    done = run(*windows_command(path))
    return json.loads(done.printed)["tokens"] / done.seconds


def measure_text(args: argparse.Namespace) -> None:
    import tokenizers

    write_text("text.jsonl", args.text_mb)
    contenders = {
        "windows": functools.partial(windows_rate, "text.jsonl"),
        "the batch call alone": functools.partial(apart, tokenizers_rate, "text.jsonl", False),
        "the call and its ids": functools.partial(apart, tokenizers_rate, "text.jsonl", True),
    }
    show(f"tokenizers {tokenizers.__version__}, tokens", interleaved(contenders, args.rounds))


def bare_loop_seconds(path: str) -> float:
    started = time.perf_counter()
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            json.loads(line)
    return time.perf_counter() - started


def reader_seconds(path: str) -> float:
    """The time for all that `windows` does to JSON Lines before the tokenizer."""
    from tfbridge.tools.inputs.json_rows import JsonOptions
    from tfbridge.tools.windows.documents import Documents

    started = time.perf_counter()
    for _ in Documents(None, None, True).in_json(path, JsonOptions()):
        pass
    return time.perf_counter() - started


def measure_reader(args: argparse.Namespace) -> None:
    write_text("text.jsonl", args.text_mb)
    contenders = {
        "reader": functools.partial(apart, reader_seconds, "text.jsonl"),
        "loop": functools.partial(apart, bare_loop_seconds, "text.jsonl"),
    }
    reader, loop = interleaved(contenders, 2 * args.rounds).values()
    ratios = spread(np.divide(reader, loop))
    print(f"The reader: {spread(reader)} s; {ratios} times a json.loads loop", flush=True)


def table_of(count: int, seed: int) -> pa.Table:
    """20 columns: 8 of integers, 7 of floats, 4 of text and one of lists. Two have nulls."""
    rng = np.random.default_rng(seed)
    words = pa.array([f"word number {n}" for n in range(50_000)])
    columns = {f"int{n}": rng.integers(0, 10 ** (n + 1), count) for n in range(8)}
    columns |= {f"float{n}": rng.normal(size=count) for n in range(5)}
    columns |= {f"price{n}": rng.integers(0, 100_000, count) / 100 for n in range(2)}
    columns |= {f"text{n}": words.take(rng.integers(0, 5 * 10 ** (n + 1), count)) for n in range(4)}
    for name in "int3", "float3":
        columns[name] = pa.array(columns[name], mask=rng.random(count) < 0.1)
    cuts = np.append(0, rng.integers(0, 9, count).cumsum())
    return pa.table(
        {**columns, "tags": pa.ListArray.from_arrays(cuts, rng.integers(0, 999, cuts[-1]))}
    )


def write_table(path: str, count: int) -> None:
    with pyarrow.parquet.ParquetWriter(path, table_of(1, 0).schema) as writer:
        for first in range(0, count, GROUP_ROWS):
            writer.write_table(table_of(min(GROUP_ROWS, count - first), first))


def example_loop_rate(path: str, output: str) -> float:
    """Rows a second of a `tf.train.Example` loop that looks at no value's type, less start-up."""
    os.environ.update(NO_GCE_CHECK="true", CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="3")
    import tensorflow as tf

    train = tf.train
    makers = {
        "int": lambda value: train.Feature(int64_list=train.Int64List(value=[value])),
        "flo": lambda value: train.Feature(float_list=train.FloatList(value=[value])),
        "tex": lambda value: train.Feature(bytes_list=train.BytesList(value=[value.encode()])),
        "tag": lambda values: train.Feature(int64_list=train.Int64List(value=values)),
    }
    started, file = time.perf_counter(), pyarrow.parquet.ParquetFile(path)
    make = {name: makers.get(name[:3], makers["flo"]) for name in file.schema_arrow.names}
    with tf.io.TFRecordWriter(output) as writer:
        for batch in file.iter_batches(4096):
            for row in batch.to_pylist():
                feature = {name: make[name](own) for name, own in row.items() if own is not None}
                example = train.Example(features=train.Features(feature=feature))
                writer.write(example.SerializeToString())
    return file.metadata.num_rows / (time.perf_counter() - started)


def convert_command(path: str, *flags: str) -> list[Any]:
    return ["-m", "tfbridge", "convert", path, "out/x", *flags, "--json"]


def convert_rate(path: str, *flags: str) -> float:
    done = run(*convert_command(path, *flags))
    return json.loads(done.printed)["records"] / done.seconds


def write_text_tables(stem: str, count: int) -> None:
    """The table as JSON Lines, and without its lists as CSV."""
    table = table_of(count, 0)
    pyarrow.csv.write_csv(table.drop_columns("tags"), f"{stem}.csv")
    with open(f"{stem}.jsonl", "w") as file:
        for batch in table.to_batches(4096):
            file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())


def measure_table(args: argparse.Namespace) -> None:
    write_table("table.parquet", ROWS)
    write_table("part.parquet", BASELINE_ROWS)
    write_text_tables("table", ROWS // 5)
    contenders = {
        "an Example loop": functools.partial(apart, example_loop_rate, "part.parquet", "loop"),
        "Parquet": functools.partial(convert_rate, "table.parquet"),
        "Parquet, shuffled": functools.partial(convert_rate, "table.parquet", "--shuffle"),
        "CSV": functools.partial(convert_rate, "table.csv"),
        "JSON Lines": functools.partial(convert_rate, "table.jsonl"),
    }
    show("convert, rows", interleaved(contenders, args.rounds), of_first=False)


def repeated(path: str, copy: str, header_lines: int = 0) -> None:
    with open(copy, "wb") as tenfold:
        for number in range(10):
            with open(path, "rb") as file:
                for _ in range(header_lines if number else 0):
                    file.readline()
                shutil.copyfileobj(file, tenfold)


def measure_memory(args: argparse.Namespace) -> None:
    write_text("1.text.jsonl", args.text_mb // 5)
    write_text_tables("1", ROWS // 25)
    for ending in "text.jsonl", "jsonl", "csv":
        repeated(f"1.{ending}", f"10.{ending}", ending == "csv")
    for times in 1, 10:
        write_table(f"{times}.parquet", times * ROWS // 5)
    commands = {
        "windows, JSON Lines": lambda n: windows_command(f"{n}.text.jsonl"),
        "convert, Parquet": lambda n: convert_command(f"{n}.parquet"),
        "convert, Parquet, shuffled": lambda n: convert_command(f"{n}.parquet", "--shuffle"),
        "convert, CSV": lambda n: convert_command(f"{n}.csv"),
        "convert, JSON Lines": lambda n: convert_command(f"{n}.jsonl"),
    }
    for title, command in commands.items():
        sizes = ([run(*command(times)).own_mb for _ in range(3)] for times in (1, 10))
        small, large = (spread(own, ".0f") for own in sizes)
        print(f"{title}: {small} MB, and {large} MB on ten times the input", flush=True)


def tokens_rate(eos_id: int | None) -> float:
    recipe = tfbridge.Tokens(LENGTH, eos_id=eos_id)
    dataset = tfbridge.TFRecordShards("windows", transform=recipe, batch_size=32, shuffle=True)
    dataset.set_epoch(0)
    started = time.perf_counter()
    count = sum(batch["labels"].numel() for batch in dataset)
    return count / (time.perf_counter() - started)


def measure_positions(args: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    ids = (EOS ** rng.random(WINDOWS * LENGTH, np.float32)).astype(np.uint16)
    ids[rng.integers(0, len(ids), len(ids) // MEAN_DOCUMENT)] = EOS
    np.save("ids.npy", ids)
    tfbridge.write_windows("ids.npy", "windows", LENGTH, LENGTH)
    contenders = {"position ids": lambda: tokens_rate(EOS), "without": lambda: tokens_rate(None)}
    interleaved(contenders, 1)  # Loads the kernels, and fills the page cache.
    show("Tokens, tokens", interleaved(contenders, 5 * args.rounds))


def show(title: str, figures: dict[str, list[float]], of_first: bool = True) -> None:
    """Print each rate, with the first's ratio to it, or else its ratio to the first."""
    (name, first), *others = figures.items()
    print(f"{title} a second. {name}: {statistics.median(first):,.0f}", flush=True)
    for other, rates in others:
        ratios = np.divide(first, rates) if of_first else np.divide(rates, first)
        words = (
            f"{name} is {spread(ratios)} of that" if of_first else f"{spread(ratios, '.1f')} times"
        )
        print(f"  {other}: {statistics.median(rates):,.0f}; {words}", flush=True)


def main() -> None:
    parts = {
        "text": measure_text,
        "reader": measure_reader,
        "table": measure_table,
        "memory": measure_memory,
        "positions": measure_positions,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text-mb", type=int, default=200)
    args = parser.parse_args()
    for part in args.parts or parts:
        with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
            os.chdir(scratch)
            os.environ["TFBRIDGE_CACHE"] = scratch
            parts[part](args)
            os.chdir("/")


if __name__ == "__main__":
    main()
