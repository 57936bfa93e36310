"""Cutting a corpus into shuffled windows of token ids."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfbridge.arrays import Array, part_sizes
from tfbridge.backends.protocols import OutColumn
from tfbridge.backends.selection import Backend, backend_for
from tfbridge.errors import InputError, require_int
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.storage.discovery import Path, Paths, listed
from tfbridge.storage.staging import output_set
from tfbridge.tools.blocks import Block, deal, frames_block
from tfbridge.tools.common import Report, in_order, progress
from tfbridge.tools.inputs.json_rows import JsonOptions
from tfbridge.tools.windows.documents import Documents
from tfbridge.tools.windows.formats import InputFinder
from tfbridge.tools.windows.joining import Corpus
from tfbridge.tools.windows.tokenizing import Tokenizer

_TOKENS_AT_ONCE = 1 << 19
_SAMPLE_TOKENS = 40


def write_windows(
    inputs: Paths,
    output_dir: Path,
    seq_length: int = 128,
    stride: int | None = None,
    num_output: int = 4,
    *,
    seed: int = 0,
    input_format: str | None = None,
    dtype: str | None = None,
    tokenizer: Path | None = None,
    eos_token: str | None = None,
    text_key: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    bos_token: str | None = None,
    array_key: str | None = None,
    split: str | None = None,
) -> Report:
    """Cut token ids or text into windows, and write them shuffled, as the feature `input_ids`.

    A window starts every `stride` tokens. The last may be short, and is left out unless it is
    over half of `seq_length`.

    Args:
        inputs: a file, directory, glob or fsspec URL, "-" for standard input, or a list of those.
            They are joined in order.
        output_dir: the directory that gets data_0.tfrecord and on.
        seq_length: the tokens in a window.
        stride: the tokens from one window's start to the next. By default it is `seq_length`, so
            that no token repeats.
        num_output: the number of files to write.
        seed: decides the order of the windows.
        input_format: "pickle", "npy", "raw", "json", "jsonl", "parquet" or "tfrecord", where the
            names do not tell. A text file is one "document", with its line breaks. With "text",
            each of its lines is a document.
        dtype: of raw ids, "uint16", "uint32" or "int32", little-endian. llm.c's files need none.
        tokenizer: for text, a Hugging Face name or a tokenizer.json.
        eos_token: follows each document. By default the tokenizer's usual one; "" for none.
        text_key: for JSON, Parquet and TFRecords, the key of the text or the ids. By default it is
            "text" or "input_ids".
        encoding: of the text. By default UTF-8, UTF-16 or UTF-32, as detected.
        overwrite: replace existing output, and remove stale files of the same set.
        bos_token: starts each document. By default the tokenizer's own, if it has one; "" for none.
        array_key: for a JSON file that is one object, the key of the array of rows.
        split: of a TFDS directory, as for `TFDSDataset`. By default "train", or its only one.

    Returns:
        A dict.

        `files`: the paths that were written.
        `records`: the number of windows.
        `tokens`: the number of tokens in the joined inputs.
        `tokens_written`: the number in all the windows.
        `dropped_share`, `repeated_share`: the shares of `tokens` that are in no window, and in more
            than one.
        `min_id`, `max_id`: the range of the ids.
        `sample`: the text of the first tokens, or None without a tokenizer.
        `documents`: the number of documents that were tokenized.
        `bos_id`, `eos_id`: the ids around each of those, or None. `Tokens` takes `eos_id`.
        `null_documents`: the number that were left out for being null.
        `mended_documents`: the number in which half a surrogate pair became U+FFFD.
        `split`: the split that was read from a TFDS directory, or None.
    """
    length = require_int("seq_length", seq_length, 1)
    stride = length if stride is None else require_int("stride", stride, 1)
    parts = require_int("num_output", num_output, 1)
    key = derive_key(ORDER, require_int("seed", seed))
    named = listed(inputs)
    finder = InputFinder(input_format, dtype, encoding, tokenizer is not None, split)
    names = [f"data_{n}.tfrecord" for n in range(parts)]
    output = output_set(output_dir, "data", r"data_\d+\.tfrecord", overwrite, named)
    output.check(names)
    files, split = finder.find(named)
    model = None if tokenizer is None else Tokenizer(os.fspath(tokenizer), eos_token, bos_token)
    documents = Documents(text_key, encoding, model is not None)
    json_options = JsonOptions(encoding, array_key, input_format == "jsonl", len(files) == 1)
    corpus = Corpus(documents, model, dtype, json_options)
    with output:
        with progress("Reading", None, " tokens") as bar:
            tokens = corpus.tokens(files, output.scratch("tokens"), bar.update)
        count = _count_windows(len(tokens), length, stride)
        if count == 0:
            raise InputError(
                f"{', '.join(named)} holds {len(tokens)} tokens, and a window of {length} needs "
                f"at least {length // 2 + 1}. Lower --seq-length."
            )
        deal(_blocks(tokens, length, stride, count, key), part_sizes(count, parts), output, None)
        report = {
            "records": count,
            "tokens": len(tokens),
            **_coverage(len(tokens), length, stride, count),
            **_describe_ids(tokens, model),
            "null_documents": documents.num_null,
            "mended_documents": documents.num_mended,
            "split": split,
        }
        return {"files": output.publish(names), **report}


def _describe_ids(tokens: Array, tokenizer: Tokenizer | None) -> Report:
    """Return the part of the report that lets a user see whether the ids are the right ones."""
    parts = (tokens[n : n + _TOKENS_AT_ONCE] for n in range(0, len(tokens), _TOKENS_AT_ONCE))
    lows, highs = zip(*((int(part.min()), int(part.max())) for part in parts))
    return {
        "min_id": min(lows),
        "max_id": max(highs),
        "sample": tokenizer.decode(tokens[:_SAMPLE_TOKENS]) if tokenizer else None,
        "documents": tokenizer.num_documents if tokenizer else 0,
        "bos_id": tokenizer.bos_id if tokenizer else None,
        "eos_id": tokenizer.eos_id if tokenizer else None,
    }


def _coverage(num_tokens: int, length: int, stride: int, count: int) -> Report:
    """How many tokens `count` windows hold, and the shares that none and that several hold."""
    last = min(length, num_tokens - (count - 1) * stride)  # Only the last can be short.
    covered = (count - 1) * min(length, stride) + last
    # Each window but the first starts with its overlap with the one before. Those overlaps are
    # windows of their own, and cover what is repeated.
    overlap = max(length - stride, 0)
    repeated = (count - 2) * min(overlap, stride) + min(overlap, last) if count > 1 else 0
    return {
        "tokens_written": (count - 1) * length + last,
        "dropped_share": 1 - covered / num_tokens,
        "repeated_share": repeated / num_tokens,
    }


def _count_windows(num_tokens: int, length: int, stride: int) -> int:
    """Return the number of windows, counting a short last one if it is over half of `length`."""
    # A window that ends exactly at the last token counts as the last one, not as a full one.
    full = max(-(-(num_tokens - length) // stride), 0)
    return full + (full * stride < num_tokens - length // 2)


def _blocks(tokens: Array, length: int, stride: int, count: int, key: np.uint64) -> Iterator[Block]:
    """Yield a corpus's `count` windows in shuffled order, as blocks of framed Examples."""
    encode = Backend(backend_for(len(tokens) // stride * length)).encoder()
    order, length = Permutation(count, key), min(length, len(tokens))
    step = max(_TOKENS_AT_ONCE // length, 1)

    def block(first: int) -> Block:
        starts = order(np.arange(first, min(first + step, count))) * stride
        lengths = np.minimum(len(tokens) - starts, length)
        # A short last window is taken as the corpus's last full one, less its first tokens.
        windows = sliding_window_view(tokens, length)[starts + lengths - length]
        if lengths.min() < length:
            windows = windows[np.arange(length) >= length - lengths[:, None]]
        ids = windows.astype(np.int64).ravel()
        rows = np.arange(len(starts))
        column = OutColumn("input_ids", "int64", rows, lengths, ids, np.empty(0, np.uint8))
        return frames_block(encode([column], len(rows)))

    return in_order(block, range(0, count, step))
