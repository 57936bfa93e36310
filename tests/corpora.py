"""A small corpus, a tokenizer for it, and the containers that corpora come in."""

import bz2
import contextlib
import functools
import gzip
import importlib
import io
import json
import lzma
import os
import sys
import threading
from pathlib import Path

from tfbridge import decode_example, read_records

zstd = importlib.import_module(
    "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
)

DOCUMENTS = ["the cat sat on the mat", "un café, s'il vous plaît", "dogs  bark\u2028loudly 🐕"]
TEXT = "".join(f"{document}\n" for document in DOCUMENTS)
JSON_LINES = "".join(json.dumps({"text": d}, ensure_ascii=False) + "\n" for d in DOCUMENTS)
WORDS = ["<|endoftext|>", "?", "!", "<s>", *sorted(set(" ".join([*DOCUMENTS, "café"]).split()))]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": functools.partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
}


def word_ids(text):
    return [WORDS.index(word) for word in text.split()]


def windows_in(directory="out"):
    return [decode_example(data)["input_ids"].tolist() for data in read_records(directory)]


def save_tokenizer(path, **changes):
    """One id for each word, saved with the truncation and padding that models come with."""
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    padding = {"strategy": {"Fixed": 50}, "direction": "Right", "pad_to_multiple_of": None}
    cutting = {"max_length": 3, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    saved = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": cutting,
        "padding": {**padding, "pad_id": 1, "pad_type_id": 0, "pad_token": "?"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    Path(path).write_text(json.dumps({**saved, **changes}))


def as_parquet(columns, **options):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, **options)
    return file.getvalue()


@contextlib.contextmanager
def piped(monkeypatch, data):
    """Standard input as a real pipe, which gets the data a few bytes at first."""
    reading, writing = os.pipe()

    def feed():
        with contextlib.suppress(BrokenPipeError), open(writing, "wb") as pipe:
            pipe.write(data[:3])
            pipe.flush()
            pipe.write(data[3:])

    (feeder := threading.Thread(target=feed)).start()
    with open(reading) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        yield f"/dev/fd/{reading}"
    feeder.join()
