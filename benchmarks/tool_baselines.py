"""The programs that `windows` and `rebalance` replace. Each prints its seconds, less start-up."""

from __future__ import annotations

import os
import random
import sys
import time

import numpy as np

LENGTH, WINDOW_FILES, RUN = 128, 4, 100
SHARDS = 16


def windows(source: str, directory: str) -> None:
    import tensorflow as tf

    tokens = np.fromfile(source, np.uint16).tolist()  # The original starts from a list.
    os.makedirs(directory)
    started = time.perf_counter()
    cut = [tokens[start : start + LENGTH] for start in range(0, len(tokens), LENGTH)]
    random.Random(0).shuffle(cut)
    writers = [tf.io.TFRecordWriter(f"{directory}/data_{n}.tfrecord") for n in range(WINDOW_FILES)]
    for number, window in enumerate(cut):
        feature = {"input_ids": tf.train.Feature(int64_list=tf.train.Int64List(value=window))}
        example = tf.train.Example(features=tf.train.Features(feature=feature))
        writers[number // RUN % WINDOW_FILES].write(example.SerializeToString())
    for writer in writers:
        writer.close()
    print(time.perf_counter() - started)


def rebalance(filetype: str, source: str, prefix: str) -> None:
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions

    read, write = {
        "tfrecord": (beam.io.ReadFromTFRecord, beam.io.WriteToTFRecord),
        "csv": (beam.io.ReadFromText, beam.io.WriteToText),
    }[filetype]
    started = time.perf_counter()
    with beam.Pipeline("FnApiRunner", options=PipelineOptions(flags=[])) as pipeline:
        _ = pipeline | read(source) | write(prefix, num_shards=SHARDS)
    print(time.perf_counter() - started)


if __name__ == "__main__":
    {"windows": windows, "rebalance": rebalance}[sys.argv[1]](*sys.argv[2:])
