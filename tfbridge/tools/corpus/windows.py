"""Cutting a corpus into shuffled windows of token ids."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfbridge.arrays import Array, part_sizes
from tfbridge.backends.selection import backend_for, load_framer
from tfbridge.errors import InputError, Unasked, require_int
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.records.format.payloads import Payloads
from tfbridge.storage.discovery import Path, Paths, listed
from tfbridge.storage.staging import output_set
from tfbridge.tools.blocks import Block, deal, frames_block
from tfbridge.tools.common import Report, in_order, progress
from tfbridge.tools.corpus.inputs import Corpus
from tfbridge.tools.corpus.pipes import find_inputs

_TOKENS_AT_ONCE = 1 << 19
_DEFAULT_STRIDE = Unasked(128)


def write_windows(
    inputs: Paths,
    output_dir: Path,
    seq_length: int = 128,
    stride: int = _DEFAULT_STRIDE,
    num_output: int = 4,
    *,
    seed: int = 0,
    input_format: str | None = None,
    dtype: str | None = None,
    tokenizer: Path | None = None,
    eos_token: str | None = None,
    text_key: str = "text",
    encoding: str | None = None,
    overwrite: bool = False,
    bos_token: str | None = None,
) -> Report:
    """Cut token ids or text into windows, and write them shuffled, as the feature `input_ids`.

    A window starts every `stride` tokens. The last may be short, and is left out unless it is
    over half of `seq_length`.

    Args:
        inputs: a file, directory, glob or fsspec URL, "-" for standard input, or a list of those.
            They are joined in order.
        output_dir: the directory that gets data_0.tfrecord and on.
        seq_length: the tokens in a window.
        stride: the tokens from one window's start to the next. The default does not follow
            `seq_length`, so it warns where they differ.
        num_output: the number of files to write.
        seed: decides the order of the windows.
        input_format: "pickle", "npy", "raw", "text", "jsonl" or "parquet", where the names do not
            tell; or "document", to take each file as one document, with its line breaks.
        dtype: for raw files, "uint16", "uint32" or "int32", little-endian.
        tokenizer: for text, a Hugging Face name or a tokenizer.json.
        eos_token: follows each document. By default the tokenizer's usual one; "" for none.
        text_key: for JSON Lines and Parquet, the key or column of the documents.
        encoding: of the text. By default UTF-8, UTF-16 or UTF-32, as detected.
        overwrite: replace existing output, and remove stale files of the same set.
        bos_token: starts each document: "auto" for the tokenizer's own, or "" for none. By default
            there is none, with a warning if the tokenizer has one.

    Returns:
        A dict.

        `files`: the paths that were written.
        `records`: the number of windows.
        `tokens`: the number of tokens in the joined inputs.
        `tokens_written`: the number in all the windows.
        `dropped_share`, `repeated_share`: the shares of `tokens` that are in no window, and in more
            than one.
        `eos_id`: the id that follows each document of text, for `Tokens`, or None.
    """
    is_unasked = isinstance(stride, Unasked)
    length, stride = require_int("seq_length", seq_length, 1), require_int("stride", stride, 1)
    parts = require_int("num_output", num_output, 1)
    key = derive_key(ORDER, require_int("seed", seed))
    model = None if tokenizer is None else os.fspath(tokenizer)
    corpus = Corpus(input_format, dtype, model, eos_token, text_key, encoding, bos_token)
    named = listed(inputs)
    paths = find_inputs(named, with_markers=input_format == "document")  # Such as __init__.py.
    names = [f"data_{n}.tfrecord" for n in range(parts)]
    output = output_set(output_dir, "data", r"data_\d+\.tfrecord", overwrite, named)
    output.check(names)
    if is_unasked and stride != length:
        _warn_of_stride(length, stride)
    with output:
        with progress("Reading", None, " tokens") as bar:
            tokens = corpus.tokens(paths, output.scratch("tokens"), bar.update)
        count = _count_windows(len(tokens), length, stride)
        if count == 0:
            raise InputError(
                f"{', '.join(named)} holds {len(tokens)} tokens, and a window of {length} needs "
                f"at least {length // 2 + 1}. Lower --seq-length."
            )
        deal(_blocks(tokens, length, stride, count, key), part_sizes(count, parts), output, None)
        report = {"files": output.publish(names), "records": count, "tokens": len(tokens)}
    return {**report, **_coverage(len(tokens), length, stride, count), "eos_id": corpus.eos_id}


def _warn_of_stride(length: int, stride: int) -> None:
    effect = f"leaves out {1 - length / stride:.0%} of the tokens"
    effect = effect if length < stride else f"writes each token about {length / stride:.3g} times"
    warnings.warn(
        f"the stride is {stride} by default, which with windows of {length} {effect}. Pass "
        f"--stride {length} (stride={length}) to write each token once, or --stride {stride} if "
        "that is meant.",
        stacklevel=3,
    )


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
    framer = load_framer(backend_for(len(tokens) // stride * length))
    order, length = Permutation(count, key), min(length, len(tokens))
    step = max(_TOKENS_AT_ONCE // length, 1)

    def block(first: int) -> Block:
        starts = order(np.arange(first, min(first + step, count))) * stride
        lengths = np.minimum(len(tokens) - starts, length)
        rows = sliding_window_view(tokens, length)[starts + lengths - length].astype(np.int64)
        for row in np.flatnonzero(lengths < length):
            rows[row, : lengths[row]] = tokens[starts[row] :]
        frames = framer.integer_frames("input_ids", rows, lengths)
        return frames_block(Payloads.framed(frames, np.append(0, framer.frame_ends(frames))))

    return in_order(block, range(0, count, step))
