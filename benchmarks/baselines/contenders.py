"""Each loader, set up as its documentation advises, as an endless stream of batches.

Each library is imported only when asked for: `tfrecord` and TensorFlow cannot share a process.
Only tfbridge's public interface is used, so that another checkout can run these too.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from generating.images import IMAGE, LABEL, NUM_CLASSES
from generating.records import (
    FLOAT_KEYS,
    INTEGER_KEYS,
    LONG_TOKENS,
    MOTION_FEATURES,
    SPARSE_KEYS,
    TOKENS,
    corpus_path,
)
from measuring.batches import Batch, Batches, endless
from measuring.machine import count_cores

import tfbridge
from baselines import transform_loaders
from baselines.workloads import (
    DECODING_ALONE,
    IN_WORKERS,
    OPTIMIZED,
    PARALLEL_READS,
    SHRUNK,
    TORCH_CAT,
    Workload,
    text_indexes,
)

if TYPE_CHECKING:
    import tensorflow as tf
    import torch
    from nvidia.dali.data_node import DataNode

MEAN = (123.68, 116.78, 103.94)
STD = (58.393, 57.12, 57.375)
SIDE = 224
SHORT_SIDE = 256
# For each kind of data, each feature's shape and dtype.
FEATURES = {
    "images": {IMAGE: ((), "string"), LABEL: ((), "int64")},
    "tokens": {"input_ids": ((TOKENS,), "int64")},
    "scalars": {
        **dict.fromkeys(INTEGER_KEYS, ((), "int64")),
        **dict.fromkeys(FLOAT_KEYS, ((), "float32")),
    },
    "motion": MOTION_FEATURES,
}
SHUFFLE_BUFFER = {"images": 1000, "tokens": 10_000}
TFRECORD_SHUFFLE_BUFFER = 128


def with_tfbridge(
    work: Workload, files: list[str], is_familiar: bool = False, **options: object
) -> Batches:
    """Load batches that the dataset makes or, if `is_familiar`, that DataLoader workers make."""
    from torch.utils.data import DataLoader

    if work.data == "sparse ids":
        return with_sparse_ids(work, files)
    if work.data == "long tokens":
        options["transform"] = tfbridge.Tokens(LONG_TOKENS)
    elif not work.has_images:
        options["features"] = {
            key: tfbridge.FixedLen(shape, dtype)
            for key, (shape, dtype) in FEATURES[work.data].items()
        }
    elif is_familiar:
        options["transform"] = tfbridge.ImageNet("resnet", train=work.shuffle)
    else:  # The output of tf.data and DALI, so that neither side does less work.
        options["transform"] = tfbridge.ImageNet(
            "resnet", train=work.shuffle, layout="HWC", one_hot=True
        )

    if is_familiar:
        dataset = tfbridge.TFRecordShards(files, shuffle=work.shuffle, **options)
        return endless(transform_loaders.load_in_workers(dataset, work.batch_size))
    dataset = tfbridge.TFRecordShards(
        files, batch_size=work.batch_size, shuffle=work.shuffle, **options
    )
    return endless(DataLoader(dataset, batch_size=None))


def with_sparse_ids(
    work: Workload, files: list[str], uses_workers: bool = False, joins_tensors: bool = False
) -> Batches:
    """Load lists of ids, and join them in the loop, as for TorchRec's `KeyedJaggedTensor`."""
    from torch.utils.data import DataLoader

    features = dict.fromkeys(SPARSE_KEYS, tfbridge.VarLen("int64"))
    dataset = tfbridge.TFRecordShards(files, features, batch_size=work.batch_size)
    # A checkout from before `Ragged.cat` has only the other way.
    join = _join_tensors if joins_tensors else getattr(tfbridge.Ragged, "cat", _join_tensors)
    num_workers = count_cores() if uses_workers else 0
    loader = DataLoader(
        dataset, batch_size=None, num_workers=num_workers, persistent_workers=uses_workers
    )
    for batch in endless(loader):
        joined = join(batch.values())
        yield {"lengths": joined.lengths.view(len(batch), -1).T, "values": joined.values}


def _join_tensors(features: Collection[tfbridge.Ragged]) -> tfbridge.Ragged:
    """Do what `Ragged.cat` does, from the tensors of each feature."""
    import torch

    values = torch.cat([rows.values for rows in features])
    return tfbridge.Ragged(values, torch.cat([rows.lengths for rows in features]))


def _parse_sparse_ids(records: tf.Tensor) -> dict[str, tf.Tensor]:
    """Give what `with_sparse_ids` does. Ragged features parse faster than sparse ones."""
    import tensorflow as tf

    spec = tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int32)
    parsed = tf.io.parse_example(records, dict.fromkeys(SPARSE_KEYS, spec))
    splits = tf.stack([parsed[key].row_splits for key in SPARSE_KEYS])
    values = tf.concat([parsed[key].values for key in SPARSE_KEYS], axis=0)
    return {"lengths": tf.transpose(splits[:, 1:] - splits[:, :-1]), "values": values}


def with_tf_data(work: Workload, files: list[str], reads_in_parallel: bool = False) -> Batches:
    import tensorflow as tf
    import tf_pipeline

    if work.has_images:
        dataset = tf_pipeline.create_dataset(
            files, work.batch_size, validation=not work.shuffle, epochs=None
        )
        return endless(dataset)
    if work.data == "sparse ids":
        parse = _parse_sparse_ids
    else:
        features = {
            key: tf.io.FixedLenFeature(shape, dtype)
            for key, (shape, dtype) in FEATURES[work.data].items()
        }
        parse = functools.partial(tf.io.parse_example, features=features)
    if reads_in_parallel:  # Only for large records: handing small ones over doubles their cost.
        records = tf.data.TFRecordDataset(files, num_parallel_reads=count_cores())
    else:
        records = tf.data.TFRecordDataset(files, buffer_size=8 << 20)
    if work.shuffle:
        records = records.shuffle(SHUFFLE_BUFFER[work.data])
    batches = records.repeat().batch(work.batch_size)
    return iter(batches.map(parse, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE))


def with_dali(work: Workload, files: list[str], use_fast_idct: bool = False) -> Batches:
    from nvidia.dali import fn

    def define_outputs() -> dict[str, DataNode]:
        example = transform_loaders.read_with_dali(
            files, FEATURES[work.data], work.shuffle, SHUFFLE_BUFFER.get(work.data, 1)
        )
        if not work.has_images:
            return example
        return {
            "image": _preprocess_with_dali(example[IMAGE], work.shuffle, use_fast_idct),
            "label": fn.one_hot(example[LABEL] - 1, num_classes=NUM_CLASSES),
        }

    return transform_loaders.run_dali(define_outputs, work.batch_size)


def _preprocess_with_dali(encoded: DataNode, train: bool, use_fast_idct: bool) -> DataNode:
    from nvidia.dali import fn, types

    # No antialiasing, as in TensorFlow's pipeline. It is also DALI's faster setting.
    linear = {"interp_type": types.INTERP_LINEAR, "antialias": False}
    if train:
        crop = fn.decoders.image_random_crop(
            encoded,
            random_area=(0.1, 1),
            random_aspect_ratio=(0.75, 1.33),
            num_attempts=100,
            use_fast_idct=use_fast_idct,
        )
        image = fn.resize(crop, size=(SIDE, SIDE), **linear)
        mirror = fn.random.coin_flip()
    else:
        whole = fn.decoders.image(encoded, use_fast_idct=use_fast_idct)
        image = fn.resize_crop_mirror(whole, resize_shorter=SHORT_SIDE, crop=(SIDE, SIDE), **linear)
        mirror = 0
    return fn.crop_mirror_normalize(image, mean=MEAN, std=STD, mirror=mirror, output_layout="HWC")


def with_tfrecord(work: Workload, files: list[str]) -> Batches:
    from tfrecord.torch.dataset import TFRecordDataset
    from torch.utils.data import ChainDataset

    kinds = {"string": "byte", "int64": "int", "float32": "float"}
    description = {key: kinds[dtype] for key, (_, dtype) in FEATURES[work.data].items()}
    transform = _make_torchvision_transform(work.shuffle) if work.has_images else None
    buffer_size = TFRECORD_SHUFFLE_BUFFER if work.shuffle else None
    shards = [
        TFRecordDataset(path, index, description, buffer_size, transform)
        for path, index in zip(files, text_indexes(files))
    ]
    return endless(transform_loaders.load_in_workers(ChainDataset(shards), work.batch_size))


def _make_torchvision_transform(train: bool) -> Callable[[dict[str, Any]], tuple]:
    """Decode and resize as uint8 tensors, which torchvision advises as faster than Pillow."""
    import torch
    from torchvision.io import ImageReadMode, decode_image
    from torchvision.transforms import v2

    if train:
        geometry = v2.Compose([v2.RandomResizedCrop(SIDE, (0.1, 1.0)), v2.RandomHorizontalFlip()])
    else:
        geometry = v2.Compose([v2.Resize(SHORT_SIDE), v2.CenterCrop(SIDE)])
    normalize = v2.Normalize(MEAN, STD, inplace=True)

    def transform(example: dict[str, Any]) -> tuple[torch.Tensor, int]:
        encoded = torch.frombuffer(bytearray(example[IMAGE]), dtype=torch.uint8)
        image = geometry(decode_image(encoded, ImageReadMode.RGB))
        # With its channels last in memory, normalising would broadcast over an axis of 3.
        return normalize(image.contiguous().float()), int(example[LABEL][0]) - 1

    return transform


def with_memmap_loop(work: Workload, files: list[str]) -> Batches:
    """Load as nanoGPT does: stack slices of one file of uint16, as inputs and as shifted targets.

    That maps the file anew for each batch, to bound its resident size. Its windows start anywhere.
    These are the ones in the shards, so that the data can be compared, and each epoch has them all.
    """
    import torch

    def stack_windows(tokens: np.ndarray, starts: np.ndarray) -> torch.Tensor:
        windows = [tokens[start : start + LONG_TOKENS] for start in starts.tolist()]
        return torch.stack([torch.from_numpy(window.astype(np.int64)) for window in windows])

    path = corpus_path(Path(files[0]).parent)
    corpus = np.load(path, "r")
    while True:
        for starts, shifted in _draw_window_starts(len(corpus), work.batch_size):
            tokens = np.memmap(path, np.uint16, "r", corpus.offset)
            yield {
                "input_ids": stack_windows(tokens, starts),
                "labels": stack_windows(tokens, shifted),
            }


def with_batched_memmap(work: Workload, files: list[str]) -> Batches:
    """Give the batches of `with_memmap_loop` from a file mapped once, with one gather each."""
    import torch

    corpus = np.load(corpus_path(Path(files[0]).parent), "r")
    windows = np.lib.stride_tricks.sliding_window_view(corpus, LONG_TOKENS)
    while True:
        for starts, shifted in _draw_window_starts(len(corpus), work.batch_size):
            yield {
                "input_ids": torch.from_numpy(windows[starts].astype(np.int64)),
                "labels": torch.from_numpy(windows[shifted].astype(np.int64)),
            }


def _draw_window_starts(num_tokens: int, batch_size: int) -> zip[tuple[np.ndarray, np.ndarray]]:
    """Return where the inputs and the targets start, for each batch of an epoch."""
    starts = np.random.default_rng().permutation(num_tokens // LONG_TOKENS) * LONG_TOKENS
    shifted = np.minimum(starts + 1, num_tokens - LONG_TOKENS)
    return zip(starts.reshape(-1, batch_size), shifted.reshape(-1, batch_size))


def decode_alone(work: Workload, files: list[str]) -> Batches:
    """Decode whole images, with no reading, parsing or resizing: the ceiling of such a loader."""
    import simplejpeg

    examples = map(tfbridge.decode_example, tfbridge.read_records(files))
    images = [example[IMAGE][0] for example in examples]
    headers = map(simplejpeg.decode_jpeg_header, images)
    largest_bytes = max(4 * height * width for height, width, *_ in headers)
    per_thread = threading.local()

    def decode(batch: list[bytes]) -> Batch:
        if not hasattr(per_thread, "buffer"):
            # Unaligned, as libjpeg-turbo's stores to aligned memory bypass the cache.
            per_thread.buffer = np.empty(largest_bytes + 4, np.uint8)[4:]
        for image in batch:
            simplejpeg.decode_jpeg(
                image, "RGBA", fastdct=True, buffer=per_thread.buffer, strict=False
            )
        return {"image": batch}

    pending = deque()
    num_threads = count_cores()
    with ThreadPoolExecutor(num_threads) as pool:
        for first in itertools.cycle(range(0, len(images), work.batch_size)):
            pending.append(pool.submit(decode, images[first : first + work.batch_size]))
            if len(pending) > 2 * num_threads:
                yield pending.popleft().result()


CONTENDERS: dict[str, Callable[[Workload, list[str]], Batches]] = {
    "tfbridge": with_tfbridge,
    OPTIMIZED: with_tfbridge,
    SHRUNK: with_tfbridge,
    "tfbridge, familiar": functools.partial(with_tfbridge, is_familiar=True),
    TORCH_CAT: functools.partial(with_sparse_ids, joins_tensors=True),
    IN_WORKERS: functools.partial(with_sparse_ids, uses_workers=True),
    "tfbridge, python": functools.partial(with_tfbridge, backend="python"),
    "Images": transform_loaders.with_images,
    "Pillow": transform_loaders.with_pillow,
    "timm's loader": transform_loaders.with_timm,
    "DALI, antialiased": transform_loaders.with_antialiasing_dali,
    "FFCV": transform_loaders.with_ffcv,
    "tf.data": with_tf_data,
    PARALLEL_READS: functools.partial(with_tf_data, reads_in_parallel=True),
    "DALI": with_dali,
    "DALI, fast IDCT": functools.partial(with_dali, use_fast_idct=True),
    "tfrecord": with_tfrecord,
    "memmap loop": with_memmap_loop,
    "memmap, batched": with_batched_memmap,
    DECODING_ALONE: decode_alone,
}
