"""Compare `RawArray` and `SerializedTensor` with tf.data's batched parsing and decoding."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring.batches import Batch, Batches, records_per_second
from measuring.machine import scaled, scratch_folder
from measuring.processes import in_new_process
from measuring.rounds import best_by_round, interleaved, ratios, spread

import tfbridge
from tfbridge.example.tensor_proto import usual_header

STORED_BYTES = 256 << 20
NUM_SHARDS = 8
WARM_UP_SECONDS = 1.0
ENDLESS_EPOCHS = 10**6
OURS = "tfbridge"
PEERS = ("tf.data", "tf.data-interleaved")  # The second reads its files in parallel.


class Workload(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    batch_size: int
    storage: str = "raw"  # Or "tensor" for a TensorProto, or "pixels" for a value for each byte.

    def to_feature(self, data: bytes) -> bytes | list[bytes]:
        """Return what a record holds for an array of these bytes."""
        if self.storage == "pixels":
            return [data[i : i + 1] for i in range(len(data))]
        if self.storage == "tensor":
            return usual_header(self.dtype, self.shape) + data
        return data


WORKLOADS = {
    "embeddings": Workload((128,), "float32", 1024),
    "small-images": Workload((3, 32, 32), "uint8", 256),
    "volumes": Workload((64, 64, 64), "float16", 16),
    "pixel-values": Workload((64, 64, 3), "uint8", 64, "pixels"),
    "serialized-tensors": Workload((128,), "float32", 1024, "tensor"),
}


def run(
    rounds: int = 5,
    seconds: float = 3,
    only: Sequence[str] = tuple(WORKLOADS),
    contenders: Sequence[str] = (OURS, *PEERS),
    scale: float = 1,
) -> None:
    for title in only:
        work = WORKLOADS[title]
        with scratch_folder() as scratch:
            sample = write_arrays(work, scratch / "sample", stored_bytes=0)
            if len({in_new_process(digest_epoch, name, work, sample) for name in contenders}) > 1:
                raise SystemExit(f"{title}: the loaders give other data")
            files = write_arrays(work, scratch / "timed", scaled(STORED_BYTES, scale))
            trials = {
                name: functools.partial(in_new_process, time_contender, name, work, files, seconds)
                for name in contenders
            }
            rates = interleaved(trials, rounds)
        print(title)
        for name, values in rates.items():
            print(f"  {name}: {spread(values, ',.0f')} records a second")
        peers = [name for name in PEERS if name in rates]
        if OURS in rates and peers:
            ratio = spread(ratios(rates[OURS], best_by_round(rates, peers)))
            print(f"  {OURS} is {ratio} times the faster tf.data")


def write_arrays(work: Workload, directory: Path, stored_bytes: int) -> list[str]:
    """Write up to `stored_bytes`, as whole batches in each shard and at least one."""
    rng = np.random.default_rng(0)
    array_bytes = math.prod(work.shape) * np.dtype(work.dtype).itemsize
    examples = [
        tfbridge.encode_example({"x": work.to_feature(rng.bytes(array_bytes)), "label": label})
        for label in range(work.batch_size + 1)
    ]
    unit = NUM_SHARDS * work.batch_size
    count = max(stored_bytes // len(examples[0]) // unit, 1) * unit
    with tfbridge.ShardedWriter(directory / "part", num_shards=NUM_SHARDS) as writer:
        for number in range(count):
            writer.write(examples[number % len(examples)])
    return writer.paths


def with_tfbridge(work: Workload, files: list[str], epochs: int) -> Batches:
    spec = tfbridge.SerializedTensor if work.storage == "tensor" else tfbridge.RawArray
    features = {"x": spec(work.shape, work.dtype), "label": tfbridge.FixedLen((), "int64")}
    dataset = tfbridge.TFRecordShards(files, features, batch_size=work.batch_size)
    for _ in range(epochs):
        yield from dataset


def with_tf_data(work: Workload, files: list[str], epochs: int, is_interleaved: bool) -> Batches:
    import tensorflow as tf

    stored_shape = [math.prod(work.shape)] if work.storage == "pixels" else []
    features = {
        "x": tf.io.FixedLenFeature(stored_shape, tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(records: tf.Tensor) -> Batch:
        example = tf.io.parse_example(records, features)
        data = example["x"]
        if work.storage == "tensor":
            # Several times as fast as mapping `parse_tensor`, which takes one at a time.
            _, (data,) = tf.io.decode_proto(
                data, "tensorflow.TensorProto", ["tensor_content"], [tf.string]
            )
        arrays = tf.io.decode_raw(data, work.dtype)
        return {**example, "x": tf.reshape(arrays, [-1, *work.shape])}

    readers = tf.data.AUTOTUNE if is_interleaved else None
    records = tf.data.TFRecordDataset(files, num_parallel_reads=readers).repeat(epochs)
    parsed = records.batch(work.batch_size).map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return iter(parsed.prefetch(tf.data.AUTOTUNE))


def open_batches(name: str, work: Workload, files: list[str], epochs: int) -> Batches:
    if name == OURS:
        return with_tfbridge(work, files, epochs)
    return with_tf_data(work, files, epochs, is_interleaved=name.endswith("interleaved"))


def time_contender(name: str, work: Workload, files: list[str], seconds: float) -> float:
    batches = open_batches(name, work, files, ENDLESS_EPOCHS)
    return records_per_second(batches, seconds, WARM_UP_SECONDS)


def digest_epoch(name: str, work: Workload, files: list[str]) -> str:
    """Return a hash of an epoch's arrays and labels, whatever their order."""
    digests = []
    for batch in open_batches(name, work, files, epochs=1):
        for array, label in zip(batch["x"].numpy(), batch["label"].numpy()):
            description = repr((array.shape, array.dtype, label)).encode()
            digests.append(hashlib.sha256(description + array.tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
