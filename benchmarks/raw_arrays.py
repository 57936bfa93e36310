"""Compare `RawArray` and `SerializedTensor` with tf.data's batched parsing and decoding.

python benchmarks/raw_arrays.py
"""

from __future__ import annotations

import argparse
import hashlib
import math
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from rounds import apart, interleaved, spread

import tfbridge
from tfbridge.example.tensor_proto import usual_header

STORED_BYTES, SHARDS, WARM_UP = 256 << 20, 8, 1.0
OURS = "tfbridge"
PEERS = "tf.data", "tf.data, interleaved"


class Workload(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    batch_size: int
    storage: str = "raw"

    def stored(self, data: bytes) -> Any:
        if self.storage == "pixels":
            return [data[at : at + 1] for at in range(len(data))]
        return usual_header(self.dtype, self.shape) * (self.storage == "tensor") + data


WORKLOADS = {
    "embeddings": Workload((128,), "float32", 1024),
    "small images": Workload((3, 32, 32), "uint8", 256),
    "volumes": Workload((64, 64, 64), "float16", 16),
    "a value for each pixel": Workload((64, 64, 3), "uint8", 64, "pixels"),
    "serialized tensors": Workload((128,), "float32", 1024, "tensor"),
}


def write(work: Workload, prefix: str, stored_bytes: int) -> list[str]:
    rng, size = np.random.default_rng(0), math.prod(work.shape) * np.dtype(work.dtype).itemsize
    arrays = (work.stored(rng.bytes(size)) for _ in range(work.batch_size + 1))
    pool = [tfbridge.encode_example({"x": own, "label": n}) for n, own in enumerate(arrays)]
    unit = SHARDS * work.batch_size
    with tfbridge.ShardedWriter(prefix, num_shards=SHARDS) as writer:
        for number in range(max(stored_bytes // len(pool[0]) // unit, 1) * unit):
            writer.write(pool[number % len(pool)])
    return writer.paths


def batches(name: str, work: Workload, files: list[str], epochs: int) -> Iterator[Any]:
    if name == OURS:
        spec = tfbridge.SerializedTensor if work.storage == "tensor" else tfbridge.RawArray
        features = {"x": spec(work.shape, work.dtype), "label": tfbridge.FixedLen((), "int64")}
        dataset = tfbridge.TFRecordShards(files, features, batch_size=work.batch_size)
        return (batch for _ in range(epochs) for batch in dataset)
    import tensorflow as tf

    values = math.prod(work.shape) if work.storage == "pixels" else 1
    stored = {
        "x": tf.io.FixedLenFeature([values] if values > 1 else [], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(records: Any) -> Any:
        example = tf.io.parse_example(records, stored)
        if work.storage == "tensor":  # It has no op that parses a batch of them.
            one = partial(tf.io.parse_tensor, out_type=work.dtype)
            arrays = tf.map_fn(one, example["x"], fn_output_signature=tf.as_dtype(work.dtype))
        else:
            arrays = tf.io.decode_raw(example["x"], work.dtype)
        return {**example, "x": tf.reshape(arrays, [-1, *work.shape])}

    readers = tf.data.AUTOTUNE if name.endswith("interleaved") else None
    records = tf.data.TFRecordDataset(files, num_parallel_reads=readers).repeat(epochs)
    parsed = records.batch(work.batch_size).map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return iter(parsed.prefetch(tf.data.AUTOTUNE))


def rate(name: str, work: Workload, files: list[str], seconds: float) -> float:
    stream = batches(name, work, files, 10**6)
    for duration in WARM_UP, seconds:
        count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < duration:
            count += len(next(stream)["label"])
    return count / elapsed


def digest(name: str, work: Workload, files: list[str]) -> str:
    """A hash of an epoch's arrays and labels, whatever their order."""
    rows = (zip(b["x"].numpy(), b["label"].numpy()) for b in batches(name, work, files, 1))
    each = (
        hashlib.sha256(repr((x.shape, x.dtype, y)).encode() + x.tobytes())
        for b in rows
        for x, y in b
    )
    return hashlib.sha256(b"".join(sorted(own.digest() for own in each))).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    options = parser.parse_args()
    os.environ.update(NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3")
    for title in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TFBRIDGE_CACHE"], work = f"{scratch}/cache", WORKLOADS[title]
            sample = write(work, f"{scratch}/sample/part", 0)
            if len({apart(digest, name, work, sample) for name in (OURS, *PEERS)}) > 1:
                raise SystemExit(f"{title}: the loaders give other data")
            files = write(work, f"{scratch}/timed/part", STORED_BYTES)
            runs = {
                n: partial(apart, rate, n, work, files, options.seconds) for n in (OURS, *PEERS)
            }
            figures = interleaved(runs, options.rounds)
        ratios = np.divide(figures[OURS], np.max([figures[name] for name in PEERS], axis=0))
        rates = "; ".join(f"{name} {spread(own, ',.0f')}" for name, own in figures.items())
        print(f"{title}: {spread(ratios)} times the faster tf.data. Records a second: {rates}")


if __name__ == "__main__":
    main()
