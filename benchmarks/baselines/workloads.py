"""What is compared: each workload's data, its contenders, and the peers that they are judged by.

A contender is a loader with one set-up. Its rate is divided by that of the fastest of its peers.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from generating import images, records

import tfbridge

OPTIMIZED = "tfbridge, optimized"
SHRUNK = "tfbridge, short side 256"
TORCH_CAT = "tfbridge, torch.cat"
IN_WORKERS = "tfbridge, in workers"
PARALLEL_READS = "tf.data, parallel reads"
DECODING_ALONE = "decoding alone"
SHORT_SIDE = 256
TIMED_RECORDS = {
    "images": 8192,
    "small images": 8192,
    "tokens": 1 << 20,
    "long tokens": 1 << 16,
    "scalars": 1 << 18,
    "sparse ids": 1 << 16,
    "motion": 512,
}


class Workload(NamedTuple):
    data: str  # A key of TIMED_RECORDS.
    batch_size: int
    shuffle: bool  # For images, augmentation too.
    contenders: dict[str, tuple[str, ...]]  # Each one's peers.
    transform: str = ""  # One of transforms.py. Images otherwise get TensorFlow's preprocessing.
    reference: str = "tf.data"  # The contender whose data the others must deliver.

    @property
    def has_images(self) -> bool:
        return self.data in ("images", "small images")


_NATIVE = ("tf.data", "DALI", "DALI, fast IDCT")
_IMAGENET = dict.fromkeys(["tfbridge", OPTIMIZED, *_NATIVE, "tfrecord", DECODING_ALONE], _NATIVE)
_SMALL_RECORDS = dict.fromkeys(["tfbridge", "tf.data", "DALI"], ("tf.data",))
_SMALL_IN_ORDER = {**_SMALL_RECORDS, "tfrecord": ("tf.data",)}
_WIDE = dict.fromkeys(["tfbridge", TORCH_CAT, IN_WORKERS, "tf.data"], ("tf.data",))
_LARGE = dict.fromkeys(["tfbridge", "tf.data", PARALLEL_READS], ("tf.data", PARALLEL_READS))
_MEMMAPS = dict.fromkeys(["tfbridge", "memmap loop", "memmap, batched"], ("memmap loop",))
if importlib.util.find_spec("ffcv"):  # It has to be built by hand.
    _SMALL_STORE = dict.fromkeys(["Images", "Pillow", "FFCV"], ("FFCV",))
else:
    _SMALL_STORE = dict.fromkeys(["Images", "Pillow"], ("Pillow",))


def _with_transform(transform: str, shuffle: bool, *others: str) -> Workload:
    contenders = dict.fromkeys(["Images", "Pillow", *others], ("Pillow",))
    return Workload("images", 64, shuffle, contenders, transform, reference="Pillow")


WORKLOADS = {
    "crop-and-flip": _with_transform("crop-and-flip", True, "timm's loader", "DALI, antialiased"),
    "bicubic-evaluation": _with_transform(
        "bicubic-evaluation", False, "timm's loader", "DALI, antialiased"
    ),
    "rand-augment": _with_transform("rand-augment", True, "timm's loader"),
    "ten-views": _with_transform("ten-views", True),
    "small-store": Workload("small images", 64, True, _SMALL_STORE, "uint8", reference="Pillow"),
    "training": Workload(
        "images", 64, True, {**_IMAGENET, "tfbridge, familiar": ("tfrecord",), SHRUNK: ("tf.data",)}
    ),
    "evaluation": Workload("images", 64, False, _IMAGENET),
    "tokens": Workload(
        "tokens", 1024, False, {**_SMALL_IN_ORDER, "tfbridge, python": ("tfrecord",)}
    ),
    "shuffled-tokens": Workload("tokens", 1024, True, _SMALL_RECORDS),
    "long-tokens": Workload("long tokens", 32, True, _MEMMAPS, reference="memmap loop"),
    "scalars": Workload("scalars", 1024, False, _SMALL_IN_ORDER),
    "wide-records": Workload("sparse ids", 128, False, _WIDE),
    "large-arrays": Workload("motion", 16, False, _LARGE),
}


def is_ours(contender: str) -> bool:
    return contender.startswith(("tfbridge", "Images"))


def option_name(contender: str) -> str:
    """Return how a contender is written on the command line: "dali-fast-idct"."""
    return contender.lower().replace(",", "").replace("'", "").replace(" ", "-")


def text_indexes(files: Collection[str]) -> list[str]:
    """Return the paths of the shards' text indexes, which DALI and tfrecord read."""
    return [f"{Path(path).parent}-indexes/{Path(path).name}.idx" for path in files]


class DataStore:
    """Writes each contender's files when they are first needed, and shares them where it can."""

    def __init__(self, jpegs: Path, scratch: Path) -> None:
        self._jpegs = jpegs
        self._scratch = scratch
        self._written: dict[Path, list[str]] = {}

    def files_for(
        self, work: Workload, contender: str, count: int, distinct: int | None = None
    ) -> list[str]:
        """Return files of `count` records. `distinct` limits the number of different images."""
        data = {OPTIMIZED: "optimized images", SHRUNK: "small images"}.get(contender, work.data)
        directory = self._scratch / f"{data}-{count}-{distinct}"
        if directory not in self._written:
            files = self._write(data, directory, count, distinct or count)
            tfbridge.build_indexes(files, to_text=f"{directory}-indexes")
            self._written[directory] = files
        if contender == "FFCV":
            return [_convert_for_ffcv(self._written[directory], count)]
        return self._written[directory]

    def _write(self, data: str, directory: Path, count: int, distinct: int) -> list[str]:
        if data == "tokens":
            return records.write_tokens(directory, count)
        if data == "long tokens":
            return records.write_tokens(directory, count, records.LONG_TOKENS)
        if data == "scalars":
            return records.write_scalars(directory, count)
        if data == "sparse ids":
            return records.write_sparse_ids(directory, count)
        if data == "motion":
            return records.write_motion(directory, count)
        examples = images.read_examples(self._jpegs, distinct)
        workspace = Path(f"{directory}-optimizing")
        if data == "optimized images":
            examples = images.optimize_examples(examples, workspace)
        elif data == "small images":
            examples = images.optimize_examples(examples, workspace, SHORT_SIDE)
        return images.write_repeated(examples, directory, count)


def _convert_for_ffcv(shards: list[str], count: int) -> str:
    from measuring.processes import in_new_process

    from baselines.transform_loaders import write_ffcv_store

    store = f"{Path(shards[0]).parent}.beton"
    if not os.path.exists(store):
        in_new_process(write_ffcv_store, shards, store)
        in_shards = sum(map(os.path.getsize, shards)) / count
        in_store = os.path.getsize(store) / count
        print(f"\nbytes an image: {in_shards:,.0f} in the shards, {in_store:,.0f} in FFCV's store")
    return store
