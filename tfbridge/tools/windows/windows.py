"""`write_windows`: cutting a corpus into shuffled windows of token ids, and writing them as shards.

A *window* is a run of consecutive tokens in the joined corpus. Each becomes one Example.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfbridge.arrays import Array, part_sizes
from tfbridge.backends.protocols import OutColumn
from tfbridge.backends.selection import Backend, backend_for
from tfbridge.errors import InputError, require_int
from tfbridge.host.prefetch import map_in_order
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.storage.discovery import Path, Paths, locate_all
from tfbridge.storage.staging import output_set
from tfbridge.text.tokenizing import DocumentTokenizer
from tfbridge.tools.blocks import Block, frames_block, write_blocks
from tfbridge.tools.common import Report, progress
from tfbridge.tools.inputs.json_rows import JsonOptions
from tfbridge.tools.windows.documents import Documents
from tfbridge.tools.windows.formats import InputFinder
from tfbridge.tools.windows.joining import CorpusReader
from tfbridge.tools.windows.tokenizing import CorpusTokenizer

_TOKENS_AT_ONCE = 1 << 19
_SAMPLE_TOKENS = 40  # The report shows the text of this many.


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
    seq_length = require_int("seq_length", seq_length, 1)
    if stride is None:
        stride = seq_length
    stride = require_int("stride", stride, 1)
    num_output = require_int("num_output", num_output, 1)
    shuffle_key = derive_key(ORDER, require_int("seed", seed))
    input_paths = locate_all(inputs)
    has_tokenizer = tokenizer is not None
    finder = InputFinder(input_format, dtype, encoding, has_tokenizer, split)

    shard_names = [f"data_{number}.tfrecord" for number in range(num_output)]
    output = output_set(output_dir, "data", r"data_\d+\.tfrecord", overwrite, input_paths)
    output.check(shard_names)

    files, split_read = finder.find(input_paths)
    corpus_tokenizer = None
    if tokenizer is not None:
        loaded = DocumentTokenizer(os.fspath(tokenizer), eos_token, bos_token)
        corpus_tokenizer = CorpusTokenizer(loaded)
    documents = Documents(text_key, encoding, has_tokenizer)
    json_options = JsonOptions(
        encoding, array_key, is_lines=input_format == "jsonl", is_only_input=len(files) == 1
    )
    corpus = CorpusReader(documents, corpus_tokenizer, dtype, json_options)

    with output:
        with progress("Reading", None, " tokens") as progress_bar:
            tokens = corpus.read_tokens(files, output.scratch("tokens"), progress_bar.update)
        num_windows = _count_windows(len(tokens), seq_length, stride)
        if num_windows == 0:
            raise InputError(
                f"{', '.join(input_paths)} holds {len(tokens)} tokens, and a window of "
                f"{seq_length} needs at least {seq_length // 2 + 1}. Lower --seq-length."
            )
        blocks = _encode_windows(tokens, seq_length, stride, num_windows, shuffle_key)
        write_blocks(blocks, part_sizes(num_windows, num_output), output, None)
        report = {
            "records": num_windows,
            "tokens": len(tokens),
            **_report_coverage(len(tokens), seq_length, stride, num_windows),
            **_report_ids(tokens, corpus_tokenizer),
            "null_documents": documents.num_null,
            "mended_documents": documents.num_mended,
            "split": split_read,
        }
        return {"files": output.publish(shard_names), **report}


def _report_ids(tokens: Array, tokenizer: CorpusTokenizer | None) -> Report:
    """Return the part of the report that lets a user see whether the ids are the right ones."""
    minimums = []
    maximums = []
    for start in range(0, len(tokens), _TOKENS_AT_ONCE):  # In chunks, to read the file only once.
        chunk = tokens[start : start + _TOKENS_AT_ONCE]
        minimums.append(int(chunk.min()))
        maximums.append(int(chunk.max()))
    report: Report = {"min_id": min(minimums), "max_id": max(maximums)}
    if tokenizer is None:
        report.update(sample=None, documents=0, bos_id=None, eos_id=None)
    else:
        report.update(
            sample=tokenizer.decode(tokens[:_SAMPLE_TOKENS]),
            documents=tokenizer.num_documents,
            bos_id=tokenizer.bos_id,
            eos_id=tokenizer.eos_id,
        )
    return report


def _report_coverage(num_tokens: int, length: int, stride: int, num_windows: int) -> Report:
    """Return how many tokens the windows hold, and the shares that none and that several hold."""
    last_start = (num_windows - 1) * stride
    last_length = min(length, num_tokens - last_start)  # Only the last window can be short.
    num_covered = (num_windows - 1) * min(length, stride) + last_length
    num_repeated = 0
    if num_windows > 1:
        # Each window but the first starts with its overlap with the one before. Those overlaps are
        # strided windows in their own right, and they cover exactly what is repeated.
        overlap = max(length - stride, 0)
        num_repeated = (num_windows - 2) * min(overlap, stride) + min(overlap, last_length)
    return {
        "tokens_written": (num_windows - 1) * length + last_length,
        "dropped_share": 1 - num_covered / num_tokens,
        "repeated_share": num_repeated / num_tokens,
    }


def _count_windows(num_tokens: int, length: int, stride: int) -> int:
    """Return the number of windows, counting a short last one if it is over half of `length`."""
    # The last window is the first that reaches the end of the corpus, even if it is full.
    num_before_last = len(range(0, num_tokens - length, stride))
    last_length = num_tokens - num_before_last * stride
    if last_length > length // 2:
        return num_before_last + 1
    return num_before_last


def _encode_windows(
    tokens: Array, length: int, stride: int, num_windows: int, shuffle_key: np.uint64
) -> Iterator[Block]:
    """Yield a corpus's windows in shuffled order, as blocks of framed Examples."""
    encode = Backend(backend_for(len(tokens) // stride * length)).encoder()
    permute = Permutation(num_windows, shuffle_key)
    length = min(length, len(tokens))
    windows_per_block = max(_TOKENS_AT_ONCE // length, 1)

    def encode_block(first_position: int) -> Block:
        stop = min(first_position + windows_per_block, num_windows)
        starts = permute(np.arange(first_position, stop)) * stride
        lengths = np.minimum(len(tokens) - starts, length)
        # A short last window is taken as the corpus's last full one, less its first tokens.
        windows = sliding_window_view(tokens, length)[starts + lengths - length]
        if lengths.min() < length:
            is_kept = np.arange(length) >= length - lengths[:, None]
            windows = windows[is_kept]
        ids = windows.astype(np.int64).ravel()
        rows = np.arange(len(starts))
        column = OutColumn("input_ids", "int64", rows, lengths, ids, np.empty(0, np.uint8))
        return frames_block(encode([column], len(rows)))

    return map_in_order(encode_block, range(0, num_windows, windows_per_block))
