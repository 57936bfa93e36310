"""Grain's packers, over TFRecord files or over documents that are already in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import grain
import numpy as np

import tfbridge

_BINS = 128  # The rows that its whole-record packers hold open. More waste less, and take longer.
_NO_THREADS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # They only trade the GIL.

PACKERS = {
    "split": grain.experimental.ConcatThenSplitIterDataset,
    "first fit": functools.partial(
        grain.experimental.FirstFitPackIterDataset, num_packing_bins=_BINS
    ),
    "best fit": functools.partial(
        grain.experimental.BestFitPackIterDataset, num_packing_bins=_BINS
    ),
}


def from_files(files: list[str]) -> grain.IterDataset:
    """Read the files in turns, unshuffled, and parse each record with protobuf's C parser."""
    from tensorflow.core.example.example_pb2 import Example

    def parse(payload: bytes) -> dict[str, np.ndarray]:
        ids = Example.FromString(payload).features.feature["input_ids"].int64_list.value
        return {"input_ids": np.array(ids, np.int64)}

    shards = [grain.experimental.TFRecordIterDataset(path) for path in files]
    return grain.IterDataset.mix(shards).map(parse)


def from_memory(files: list[str]) -> grain.IterDataset:
    """Shuffle documents that were decoded beforehand, so that only the packer is timed."""
    records = tfbridge.TFRecordShards(files)
    documents = [{"input_ids": record["input_ids"].numpy()} for record in records]
    return grain.MapDataset.source(documents).shuffle(0).to_iter_dataset(_NO_THREADS)


def batches(
    source: Callable[[list[str]], grain.IterDataset],
    packer: str,
    files: list[str],
    length: int,
    batch_size: int,
) -> Iterable[dict[str, np.ndarray]]:
    """Return the batches of a packer. Those for whole records get them truncated."""
    documents = source(files)
    if packer != "split":
        documents = documents.map(lambda document: {"input_ids": document["input_ids"][:length]})
    return PACKERS[packer](documents, length_struct={"input_ids": length}).batch(batch_size)
