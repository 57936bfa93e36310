"""Each loader, set up as its documentation advises, as an endless stream of batches.

A batch is a dict. Each library is imported only when asked for: `tfrecord` and TensorFlow cannot
share a process.
"""

from __future__ import annotations

import functools
import io
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import own_transforms
from workloads import FLOAT_KEYS, INTEGER_KEYS, LONG_TOKENS, SHRUNK, TOKENS, Workload, cores

Batches = Iterator[dict[str, Any]]

MEAN, STD = (123.68, 116.78, 103.94), (58.393, 57.12, 57.375)
IMAGE, LABEL = "image/encoded", "image/class/label"
SHAPES_AND_DTYPES = {
    "tokens": {"input_ids": ((TOKENS,), "int64")},
    "scalars": {
        **dict.fromkeys(INTEGER_KEYS, ((), "int64")),
        **dict.fromkeys(FLOAT_KEYS, ((), "float32")),
    },
}
SHUFFLE_BUFFER = {"images": 1000, "tokens": 10_000}


def text_index_dir(files: list[str]) -> str:
    return f"{Path(files[0]).parent}-indexes"


def text_indexes(files: list[str]) -> list[str]:
    return [f"{text_index_dir(files)}/{Path(path).name}.idx" for path in files]


def named(batch: Any) -> dict[str, Any]:
    return batch if isinstance(batch, dict) else dict(zip(("image", "label"), batch))


def with_tfbridge(
    work: Workload, files: list[str], is_familiar: bool = False, **options: Any
) -> Batches:
    from torch.utils.data import DataLoader

    from tfbridge import FixedLen, ImageNet, TFRecordShards, Tokens

    if work.data == "images":
        # The output of the peers that it is compared with, so that neither does less work.
        output = {} if is_familiar else {"layout": "HWC", "one_hot": True}
        options["transform"] = ImageNet("resnet", train=work.shuffle, **output)
    elif work.data == "long tokens":
        options["transform"] = Tokens(LONG_TOKENS)
    else:
        options["features"] = {k: FixedLen(*f) for k, f in SHAPES_AND_DTYPES[work.data].items()}
    batch_size = None if is_familiar else work.batch_size
    dataset = TFRecordShards(files, batch_size=batch_size, shuffle=work.shuffle, **options)
    loader = in_workers(dataset, work) if is_familiar else DataLoader(dataset, batch_size=None)
    for epoch in itertools.count():
        dataset.set_epoch(epoch)
        yield from map(named, loader)


def in_workers(dataset: Any, work: Workload) -> Any:
    from torch.utils.data import DataLoader

    return DataLoader(
        dataset,
        work.batch_size,
        num_workers=cores(),
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def with_tf_data(work: Workload, files: list[str]) -> Batches:
    import tensorflow as tf
    import tf_pipeline

    if work.data == "images":
        dataset = tf_pipeline.create_dataset(
            files, work.batch_size, validation=not work.shuffle, epochs=None
        )
        return map(named, dataset)
    features = {k: tf.io.FixedLenFeature(*f) for k, f in SHAPES_AND_DTYPES[work.data].items()}
    records = tf.data.TFRecordDataset(files, buffer_size=8 << 20)
    if work.shuffle:
        records = records.shuffle(SHUFFLE_BUFFER[work.data])
    batches = records.repeat().batch(work.batch_size)
    parsed = batches.map(lambda batch: tf.io.parse_example(batch, features), tf.data.AUTOTUNE)
    return iter(parsed.prefetch(tf.data.AUTOTUNE))


def with_dali(work: Workload, files: list[str], **decoding: Any) -> Batches:
    from nvidia.dali import fn, pipeline_def, tfrecord, types

    def fixed(shape: tuple[int, ...], dtype: str) -> Any:
        default = {"string": "", "int64": 0, "float32": 0.0}[dtype]
        return tfrecord.FixedLenFeature(list(shape), getattr(tfrecord, dtype), default)

    def preprocessed(encoded: Any) -> Any:
        # No antialiasing, as in TensorFlow's pipeline. It is also DALI's faster setting.
        linear = {"interp_type": types.INTERP_LINEAR, "antialias": False}
        if work.shuffle:
            crop = fn.decoders.image_random_crop(
                encoded,
                random_area=(0.1, 1),
                random_aspect_ratio=(0.75, 1.33),
                num_attempts=100,
                **decoding,
            )
            image, mirror = fn.resize(crop, size=(224, 224), **linear), fn.random.coin_flip()
        else:
            whole, mirror = fn.decoders.image(encoded, **decoding), 0
            image = fn.resize_crop_mirror(whole, resize_shorter=256, crop=(224, 224), **linear)
        return fn.crop_mirror_normalize(
            image, mean=MEAN, std=STD, mirror=mirror, output_layout="HWC"
        )

    features = SHAPES_AND_DTYPES.get(work.data, {IMAGE: ((), "string"), LABEL: ((), "int64")})

    @pipeline_def(batch_size=work.batch_size, num_threads=cores(), device_id=None)
    def pipeline() -> tuple[Any, ...]:
        example = fn.readers.tfrecord(
            path=files,
            index_path=text_indexes(files),
            features={key: fixed(*feature) for key, feature in features.items()},
            random_shuffle=work.shuffle,
            initial_fill=SHUFFLE_BUFFER.get(work.data, 1),
        )
        if work.data != "images":
            return tuple(example[key] for key in features)
        return preprocessed(example[IMAGE]), fn.one_hot(example[LABEL] - 1, num_classes=1000)

    running = pipeline()
    running.build()
    while True:
        # Left in DALI's own buffers: its iterator for PyTorch would copy each batch as well.
        outputs = running.run()
        yield named(outputs) if work.data == "images" else dict(zip(features, outputs))


def with_tfrecord(work: Workload, files: list[str]) -> Batches:
    from tfrecord.torch.dataset import TFRecordDataset
    from torch.utils.data import ChainDataset

    description, transform = {IMAGE: "byte", LABEL: "int"}, None
    if work.data == "images":
        transform = pillow_transform(work.shuffle)
    else:
        kinds = {"int64": "int", "float32": "float"}
        description = {key: kinds[f[1]] for key, f in SHAPES_AND_DTYPES[work.data].items()}
    shards = [
        TFRecordDataset(path, index, description, 128 * work.shuffle, transform)
        for path, index in zip(files, text_indexes(files))
    ]
    loader = in_workers(ChainDataset(shards), work)
    while True:
        yield from map(named, loader)


def pillow_transform(train: bool) -> Any:
    import torch
    from PIL import Image
    from torchvision.transforms import v2

    geometry = (
        [v2.RandomResizedCrop(224, (0.1, 1.0)), v2.RandomHorizontalFlip()]
        if train
        else [v2.Resize(256), v2.CenterCrop(224)]
    )
    to_floats = v2.PILToTensor(), v2.ToDtype(torch.float32), v2.Normalize(MEAN, STD, inplace=True)
    preprocess = v2.Compose([*geometry, *to_floats])

    def transform(example: dict[str, Any]) -> tuple[Any, int]:
        image = Image.open(io.BytesIO(example[IMAGE])).convert("RGB")
        return preprocess(image), int(example[LABEL][0]) - 1

    return transform


def with_memmap(work: Workload, files: list[str], maps_anew: bool) -> Batches:
    """nanoGPT's way: slices of one file of uint16, stacked as inputs and as shifted targets.

    That maps the file anew for each batch, to bound its resident size. Its windows start anywhere.
    These are the ones in the shards, so that the data can be compared, and each epoch has them all.
    """
    import numpy as np
    import torch

    path = f"{Path(files[0]).parent}.npy"
    tokens = np.load(path, "r")
    size, offset = len(tokens), tokens.offset
    while True:
        for starts in (torch.randperm(size // LONG_TOKENS) * LONG_TOKENS).split(work.batch_size):
            tokens = np.memmap(path, np.uint16, "r", offset) if maps_anew else tokens
            starts = starts.tolist()
            shifted = [min(start + 1, size - LONG_TOKENS) for start in starts]
            inputs, targets = (
                torch.stack(
                    [torch.from_numpy(tokens[at : at + LONG_TOKENS].astype("i8")) for at in own]
                )
                for own in (starts, shifted)
            )
            yield {"input_ids": inputs, "labels": targets}


def decoding_alone(work: Workload, files: list[str]) -> Batches:
    """The ceiling of a loader that decodes whole images: no reading, parsing or resizing."""
    import numpy as np
    import simplejpeg

    from tfbridge import decode_example, read_records

    images = [decode_example(record)[IMAGE][0] for record in read_records(files)]
    largest = max(4 * h * w for h, w, *_ in map(simplejpeg.decode_jpeg_header, images))
    own, pending = threading.local(), deque()

    def decode(batch: list[bytes]) -> dict[str, Any]:
        own.buffer = own.buffer if hasattr(own, "buffer") else np.empty(largest + 4, "u1")[4:]
        for image in batch:
            simplejpeg.decode_jpeg(image, "RGBA", fastdct=True, buffer=own.buffer, strict=False)
        return {"image": batch}

    with ThreadPoolExecutor(cores()) as pool:
        for first in itertools.cycle(range(0, len(images), work.batch_size)):
            pending.append(pool.submit(decode, images[first : first + work.batch_size]))
            if len(pending) > 2 * cores():
                yield pending.popleft().result()


CONTENDERS = {
    "tfbridge": with_tfbridge,
    "tfbridge, optimized": with_tfbridge,
    "tfbridge, familiar": functools.partial(with_tfbridge, is_familiar=True),
    "tfbridge, python": functools.partial(with_tfbridge, backend="python"),
    SHRUNK: with_tfbridge,
    "Images": own_transforms.with_images,
    "Pillow": own_transforms.with_pillow,
    "timm's loader": own_transforms.with_timm,
    "DALI, antialiased": lambda work, files: own_transforms.with_antialiasing_dali(
        work, files, text_indexes(files)
    ),
    "FFCV": own_transforms.with_ffcv,
    "tf.data": with_tf_data,
    "DALI": with_dali,
    "DALI, fast IDCT": functools.partial(with_dali, use_fast_idct=True),
    "tfrecord": with_tfrecord,
    "memmap loop": functools.partial(with_memmap, maps_anew=True),
    "memmap loop, mapped once": functools.partial(with_memmap, maps_anew=False),
    "decoding alone": decoding_alone,
}
