"""What is compared: each workload's data, its contenders, and the peers that it is judged by."""

from __future__ import annotations

import importlib.util
import os
from typing import NamedTuple

import numpy as np

TOKENS, LONG_TOKENS = 128, 2048
INTEGER_KEYS = [f"category_{number}" for number in range(20)]
FLOAT_KEYS = [f"measure_{number}" for number in range(20)]
_VOCABULARY = 50_257


class Workload(NamedTuple):
    data: str
    batch_size: int
    shuffle: bool  # For images, augmentation too.
    contenders: dict[str, tuple[str, ...]]  # Each is compared with the faster of its peers.
    transform: str = ""  # One of transforms.py. Images otherwise get TensorFlow's preprocessing.
    reference: str = "tf.data"  # The contender whose data the others must deliver.


_NATIVE = "tf.data", "DALI", "DALI, fast IDCT"
_IMAGES = dict.fromkeys(["tfbridge", "tfbridge, optimized", *_NATIVE, "tfrecord"], _NATIVE)
_IMAGES["decoding alone"] = _NATIVE
_SMALL = dict.fromkeys(["tfbridge", "tf.data", "DALI"], ("tf.data",))
_LOOPS = "memmap loop", "memmap loop, mapped once"
_FFCV = ("FFCV",) if importlib.util.find_spec("ffcv") else ()  # It has to be built by hand.
SHRUNK = "tfbridge, short side 256"


def _own(transform: str, shuffle: bool, *others: str) -> Workload:
    contenders = dict.fromkeys(["Images", "Pillow", *others], ("Pillow",))
    return Workload("images", 64, shuffle, contenders, transform, "Pillow")


WORKLOADS = {
    "crop-and-flip": _own("crop-and-flip", True, "timm's loader", "DALI, antialiased"),
    "bicubic-evaluation": _own("bicubic-evaluation", False, "timm's loader", "DALI, antialiased"),
    "rand-augment": _own("rand-augment", True, "timm's loader"),
    "ten-views": _own("ten-views", True),
    "small-store": Workload(
        "small images",
        64,
        True,
        dict.fromkeys(["Images", "Pillow", *_FFCV], _FFCV or ("Pillow",)),
        "uint8",
        "Pillow",
    ),
    "training": Workload(
        "images", 64, True, {**_IMAGES, "tfbridge, familiar": ("tfrecord",), SHRUNK: ("tf.data",)}
    ),
    "evaluation": Workload("images", 64, False, _IMAGES),
    "tokens": Workload(
        "tokens",
        1024,
        False,
        {**_SMALL, "tfrecord": ("tf.data",), "tfbridge, python": ("tfrecord",)},
    ),
    "shuffled-tokens": Workload("tokens", 1024, True, _SMALL),
    "long-tokens": Workload(
        "long tokens", 32, True, dict.fromkeys(["tfbridge", *_LOOPS], _LOOPS[:1]), "", _LOOPS[0]
    ),
    "scalars": Workload("scalars", 1024, False, {**_SMALL, "tfrecord": ("tf.data",)}),
}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def write_tokens(directory: str, count: int, length: int = TOKENS) -> list[str]:
    """Ids fall off as in a BPE vocabulary, so their varints have one, two and three bytes."""
    import tfbridge

    os.makedirs(directory)
    ids = _VOCABULARY ** np.random.default_rng(0).random(count * length, np.float32)
    np.save(corpus := f"{directory}.npy", ids.astype(np.uint16))
    return tfbridge.write_windows(corpus, directory, length, length, 8)["files"]


def write_scalars(directory: str, count: int) -> list[str]:
    """Each record has its keys in an order of its own, as protobuf's maps leave them."""
    import tfbridge
    from tfbridge.example.wire import delimited, submessages

    def entry(key: str, value: float) -> bytes:
        example = tfbridge.encode_example({key: value})
        ((_, span),) = submessages(example, (0, len(example)), 1)
        return example[slice(*span)]

    rng, pool = np.random.default_rng(0), 1000
    values = {key: (10 ** rng.uniform(0, 7, pool)).astype(int).tolist() for key in INTEGER_KEYS}
    values |= {key: rng.normal(size=pool).tolist() for key in FLOAT_KEYS}
    entries = np.array([[entry(key, v) for v in own] for key, own in values.items()], object)
    keys = rng.permuted(np.tile(np.arange(len(values)), (count, 1)), axis=1)
    with tfbridge.ShardedWriter(f"{directory}/part", num_shards=8) as writer:
        for row in entries[keys, rng.integers(0, pool, keys.shape)].tolist():
            writer.write(delimited(1, b"".join(row)))
    return writer.paths
