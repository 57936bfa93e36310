"""Write the text and tables that the converting tools read."""

from __future__ import annotations

import csv
import itertools
import json
import shutil
import sysconfig
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

DOCUMENT_LINES = 100
GROUP_ROWS = 250_000


def library_sources() -> list[Path]:
    """Return the source files of Python's own library."""
    root = Path(sysconfig.get_path("stdlib"))
    return sorted(file for file in root.rglob("*.py") if "site-packages" not in file.parts)


def write_text(path: str, megabytes: float) -> None:
    """Write Python's library as JSON Lines, in documents of about 4 KB: real text that all have.

    Each document gets a typographic apostrophe, because few real corpora are plain ASCII.
    """
    with open(path, "w", encoding="utf-8") as corpus:
        for source in itertools.cycle(library_sources()):
            lines = source.read_text("utf-8", "ignore").splitlines(keepends=True)
            for first in range(0, len(lines), DOCUMENT_LINES):
                text = "".join(lines[first : first + DOCUMENT_LINES])
                print(json.dumps({"text": f"{text}\u2019"}, ensure_ascii=False), file=corpus)
            if corpus.tell() > megabytes * 1e6:
                return


def write_sentences(source: str, quoted_path: str, plain_path: str) -> None:
    """Write the lines of `write_text` as two TSVs: as a spreadsheet quotes it, and unquoted."""
    rows = [("text", "label")]
    with open(source, encoding="utf-8") as documents:
        for document in documents:
            text = json.loads(document)["text"].replace("\\", "")
            for line in text.split("\n"):
                sentence = " ".join(line.split())
                rows.append((f"a {sentence}", len(sentence)))
    with open(quoted_path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file, "excel-tab").writerows(rows)
    with open(plain_path, "w", encoding="utf-8") as file:
        for text, label in rows:
            file.write(f"{text}\t{label}\n".replace('"', "'"))


def make_table(count: int, seed: int) -> pa.Table:
    """Make 20 columns: 8 of integers, 7 of floats, 4 of text and one of lists. Two have nulls."""
    rng = np.random.default_rng(seed)
    words = pa.array([f"word number {number}" for number in range(50_000)])
    columns = {}
    for i in range(8):
        columns[f"int{i}"] = rng.integers(0, 10 ** (i + 1), count)
    for i in range(5):
        columns[f"float{i}"] = rng.normal(size=count)
    for i in range(2):
        columns[f"price{i}"] = rng.integers(0, 100_000, count) / 100
    for i in range(4):
        columns[f"text{i}"] = words.take(rng.integers(0, 5 * 10 ** (i + 1), count))
    for name in "int3", "float3":
        columns[name] = pa.array(columns[name], mask=rng.random(count) < 0.1)
    offsets = np.append(0, rng.integers(0, 9, count).cumsum())
    columns["tags"] = pa.ListArray.from_arrays(offsets, rng.integers(0, 999, offsets[-1]))
    return pa.table(columns)


def write_parquet(path: str | Path, count: int) -> None:
    with pyarrow.parquet.ParquetWriter(path, make_table(1, seed=0).schema) as writer:
        for first in range(0, count, GROUP_ROWS):
            writer.write_table(make_table(min(GROUP_ROWS, count - first), seed=first))


def write_csv(path: str, count: int) -> None:
    """Write the table without its lists."""
    pyarrow.csv.write_csv(make_table(count, seed=0).drop_columns("tags"), path)


def write_json_lines(path: str, count: int) -> None:
    with open(path, "w") as file:
        for batch in make_table(count, seed=0).to_batches(4096):
            file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())


def write_tenfold(source: str, destination: str, has_header: bool = False) -> None:
    """Write ten copies of a file, one after another. A header line is kept only in the first."""
    with open(destination, "wb") as tenfold:
        for copy in range(10):
            with open(source, "rb") as file:
                if has_header and copy > 0:
                    file.readline()
                shutil.copyfileobj(file, tenfold)
