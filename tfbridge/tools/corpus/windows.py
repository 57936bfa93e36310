"""Cutting a corpus into shuffled windows of token ids."""

from __future__ import annotations

import os

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tfbridge.arrays import Array, Bytes, part_sizes
from tfbridge.backends.selection import load_framer, resolve_backend
from tfbridge.errors import InputError, require_int
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.storage.discovery import Path, Paths, find_sources, listed
from tfbridge.storage.sink import Sink
from tfbridge.storage.staging import OutputSet, output_set
from tfbridge.tools.common import Report, in_order, progress
from tfbridge.tools.corpus.inputs import Corpus

_TOKENS_AT_ONCE = 1 << 19
_SMALL_CORPUS = 1 << 18  # Below this, loading Numba takes longer than it saves.


def write_windows(
    inputs: Paths,
    output_dir: Path,
    seq_length: int = 128,
    stride: int = 128,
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
) -> Report:
    """Cut token ids or text into windows, and write them shuffled, as the feature `input_ids`.

    A window starts every `stride` tokens. The last may be short, and is left out unless it is
    over half of `seq_length`.

    Args:
        inputs: a file, directory, glob or fsspec URL, or a list of those. They are joined in order.
        output_dir: the directory that gets data_0.tfrecord and on.
        seq_length: the tokens in a window.
        stride: the tokens from one window's start to the next.
        num_output: the number of files to write.
        seed: decides the order of the windows.
        input_format: "pickle", "npy", "raw", "text" or "jsonl", where the names do not tell.
        dtype: for raw files, "uint16", "uint32" or "int32", little-endian.
        tokenizer: for text, a Hugging Face name or a tokenizer.json.
        eos_token: follows each document. By default the tokenizer's usual one; "" for none.
        text_key: for JSON Lines, the key of the document in each object.
        encoding: of the text. By default UTF-8, UTF-16 or UTF-32, as detected.
        overwrite: replace existing output, and remove stale files of the same set.

    Returns:
        A dict.

        `files`: the paths that were written.
        `records`: the number of windows.
        `tokens`: the number of tokens in the joined inputs.
    """
    length, stride = require_int("seq_length", seq_length, 1), require_int("stride", stride, 1)
    parts = require_int("num_output", num_output, 1)
    key = derive_key(ORDER, require_int("seed", seed))
    model = None if tokenizer is None else os.fspath(tokenizer)
    corpus = Corpus(input_format, dtype, model, eos_token, text_key, encoding)
    named = listed(inputs)
    paths, names = find_sources(named), [f"data_{n}.tfrecord" for n in range(parts)]
    output = output_set(output_dir, "data", r"data_\d+\.tfrecord", overwrite, named)
    output.check(names)
    with output:
        with progress("Reading", None, " tokens") as bar:
            tokens = corpus.tokens(paths, output.staged("tokens"), bar.update)
        count = _count_windows(len(tokens), length, stride)
        if count == 0:
            raise InputError(
                f"{', '.join(named)} holds {len(tokens)} tokens, and a window of {length} needs "
                f"at least {length // 2 + 1}. Lower --seq-length."
            )
        _write(_Windows(tokens, length, stride, Permutation(count, key)), count, parts, output)
        return {"files": output.publish(names), "records": count, "tokens": len(tokens)}


def _count_windows(num_tokens: int, length: int, stride: int) -> int:
    """Return the number of windows, counting a short last one if it is over half of `length`."""
    # A window that ends exactly at the last token counts as the last one, not as a full one.
    full = max(-(-(num_tokens - length) // stride), 0)
    return full + (full * stride < num_tokens - length // 2)


class _Windows:
    """A corpus's windows in shuffled order, which are encoded on demand."""

    def __init__(self, tokens: Array, length: int, stride: int, order: Permutation) -> None:
        self._tokens, self._stride, self._order = tokens, stride, order
        self.length = min(length, len(tokens))
        is_small = len(tokens) // stride * length < _SMALL_CORPUS
        self._framer = load_framer("python" if is_small else resolve_backend("auto"))

    def frames(self, places: range) -> Bytes:
        """Return the windows at these places in the shuffled order, as framed Examples."""
        tokens, length = self._tokens, self.length
        starts = self._order(np.arange(places.start, places.stop)) * self._stride
        lengths = np.minimum(len(tokens) - starts, length)
        rows = sliding_window_view(tokens, length)[starts + lengths - length].astype(np.int64)
        for row in np.flatnonzero(lengths < length):
            rows[row, : lengths[row]] = tokens[starts[row] :]
        return self._framer.integer_frames("input_ids", rows, lengths)


def _write(windows: _Windows, count: int, parts: int, output: OutputSet) -> None:
    step, first = max(_TOKENS_AT_ONCE // windows.length, 1), 0
    with progress("Writing", count, " windows") as bar:
        for number, size in enumerate(part_sizes(count, parts)):
            places, first = range(first, first + size), first + size
            batches = [places[start : start + step] for start in range(0, size, step)]
            sink = Sink(output.staged(number))
            for frames, batch in zip(in_order(windows.frames, batches), batches):
                sink.write(frames.data)
                bar.update(len(batch))
            sink.close()
