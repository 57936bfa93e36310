"""The programs that `windows`, `convert`, `rebalance` and the writers replace.

Each returns its seconds, less its start-up. The TensorFlow loops fill their messages in place,
which is about twice as fast as nesting constructors, each of which copies what it is given.
"""

from __future__ import annotations

import os
import random
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa
    import tensorflow as tf

WINDOW_LENGTH = 128
WINDOW_FILES = 4
WINDOWS_PER_TURN = 100  # Written to one file before the next gets its turn.
REBALANCED_SHARDS = 16
TABLE_BATCH_ROWS = 4096


def write_windows_with_tensorflow(source: str, directory: str) -> float:
    """Cut a file of uint16 ids into windows, shuffle them, and write them as Examples."""
    import tensorflow as tf

    tokens = np.fromfile(source, np.uint16).tolist()  # The original starts from a list.
    os.makedirs(directory)
    paths = [f"{directory}/data_{number}.tfrecord" for number in range(WINDOW_FILES)]
    writers = [tf.io.TFRecordWriter(path) for path in paths]

    started = time.perf_counter()
    starts = list(range(0, len(tokens), WINDOW_LENGTH))
    random.Random(0).shuffle(starts)
    example = tf.train.Example()
    ids = example.features.feature["input_ids"].int64_list.value
    for number, start in enumerate(starts):
        del ids[:]
        ids.extend(tokens[start : start + WINDOW_LENGTH])
        writers[number // WINDOWS_PER_TURN % WINDOW_FILES].write(example.SerializeToString())
    for writer in writers:
        writer.close()
    return time.perf_counter() - started


def convert_with_tensorflow(source: str | Path, output: str) -> float:
    """Write an Example for each row of a Parquet file."""
    import pyarrow.compute  # Or the first cast would import it, on the clock.
    import pyarrow.parquet
    import tensorflow as tf

    make_example = tf.train.Example  # TensorFlow may load these on first use.
    with tf.io.TFRecordWriter(output) as writer:
        started = time.perf_counter()
        for batch in pyarrow.parquet.ParquetFile(source).iter_batches(TABLE_BATCH_ROWS):
            examples = [make_example() for _ in range(len(batch))]
            rows = [example.features.feature for example in examples]
            for name, column in zip(batch.schema.names, batch.columns):
                _add_column(rows, name, column)
            for example in examples:
                writer.write(example.SerializeToString())
    return time.perf_counter() - started


def _add_column(rows: Sequence[dict[str, tf.train.Feature]], name: str, column: pa.Array) -> None:
    """Add a column's values to the rows' features, looking at its type only once."""
    import pyarrow as pa

    if pa.types.is_string(column.type):
        for row, text in zip(rows, column.cast(pa.binary()).to_pylist()):
            row[name].bytes_list.value.append(text)
    elif pa.types.is_list(column.type):
        for row, values in zip(rows, column.to_pylist()):
            row[name].int64_list.value.extend(values)
    elif pa.types.is_integer(column.type):
        for row, value in zip(rows, column.to_pylist()):
            if value is not None:
                row[name].int64_list.value.append(value)
    else:
        for row, value in zip(rows, column.to_pylist()):
            if value is not None:
                row[name].float_list.value.append(value)


def write_embeddings_with_tensorflow(
    batches: Iterable[dict[str, np.ndarray]], output: str | Path
) -> float:
    """Write an Example for each id and embedding."""
    import tensorflow as tf

    example = tf.train.Example()
    ids = example.features.feature["id"].int64_list.value
    floats = example.features.feature["embedding"].float_list.value
    ids.append(0)
    started = time.perf_counter()
    with tf.io.TFRecordWriter(str(output)) as writer:
        for batch in batches:
            for number, embedding in zip(batch["id"].tolist(), batch["embedding"]):
                ids[0] = number
                del floats[:]
                floats.extend(memoryview(embedding))  # Quicker than a list, or the array itself.
                writer.write(example.SerializeToString())
    return time.perf_counter() - started


def rebalance_with_beam(filetype: str, source: str, prefix: str) -> float:
    """Rewrite a file of records or lines as shards, with Beam's local runner."""
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    if filetype == "tfrecord":
        read = beam.io.ReadFromTFRecord(source)
        write = beam.io.WriteToTFRecord(prefix, num_shards=REBALANCED_SHARDS)
    else:
        read = beam.io.ReadFromText(source)
        write = beam.io.WriteToText(prefix, num_shards=REBALANCED_SHARDS)
    started = time.perf_counter()
    with beam.Pipeline("FnApiRunner", options=PipelineOptions(flags=[])) as pipeline:
        _ = pipeline | read | write
    return time.perf_counter() - started
