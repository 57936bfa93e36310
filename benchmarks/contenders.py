"""One timed epoch of one loader, in a process of its own. Prints its figures as JSON.

Each loader is imported only in its own process: `tfrecord` and TensorFlow cannot share one.
"""

from __future__ import annotations

import io
import json
import os
import sys
import time
from collections.abc import Iterable
from typing import Any

import psutil

BATCH_SIZE = 64
WARM_UP_BATCHES = 16


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def with_tfbridge(files: list[str], train: bool) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    from tfbridge import ImageNet, TFRecordShards

    # The same output as tf.data's, so that neither does less work.
    recipe = ImageNet("resnet", train=train, layout="HWC", one_hot=True)
    dataset = TFRecordShards(
        files, transform=recipe, batch_size=BATCH_SIZE, shuffle=train, remainder="drop"
    )
    return DataLoader(dataset, batch_size=None)


def with_tf_data(files: list[str], train: bool) -> Iterable[Any]:
    import tf_pipeline

    return tf_pipeline.create_dataset(files, BATCH_SIZE, "resnet", validation=not train)


def with_tfrecord(files: list[str], train: bool) -> Iterable[Any]:
    import torch
    from PIL import Image
    from tfrecord.tools.tfrecord2idx import create_index
    from tfrecord.torch.dataset import TFRecordDataset
    from torchvision.transforms import v2

    geometry = (
        [v2.RandomResizedCrop(224, (0.05, 1.0)), v2.RandomHorizontalFlip()]
        if train
        else [v2.Resize(256), v2.CenterCrop(224)]
    )
    normalise = v2.Normalize((123.68, 116.78, 103.94), (58.393, 57.12, 57.375), inplace=True)
    preprocess = v2.Compose([*geometry, v2.PILToTensor(), v2.ToDtype(torch.float32), normalise])

    def transform(example: dict[str, Any]) -> tuple[Any, int]:
        image = Image.open(io.BytesIO(example["image/encoded"])).convert("RGB")
        return preprocess(image), int(example["image/class/label"][0]) - 1

    description = {"image/encoded": "byte", "image/class/label": "int"}
    shards = []
    for path in files:
        create_index(path, f"{path}.idx")  # Without one, every worker would read every record.
        shards.append(TFRecordDataset(path, f"{path}.idx", description, 128 * train, transform))
    return torch.utils.data.DataLoader(
        torch.utils.data.ChainDataset(shards),
        BATCH_SIZE,
        num_workers=cores(),
        drop_last=True,
        multiprocessing_context="fork",
    )


CONTENDERS = {"tfbridge": with_tfbridge, "tf.data": with_tf_data, "tfrecord": with_tfrecord}


def time_epoch(batches: Iterable[Any]) -> dict[str, Any]:
    process, times, resident = psutil.Process(), [], []
    for images, _ in batches:
        if len(images) != BATCH_SIZE or sorted(images.shape[1:]) != [3, 224, 224]:
            raise SystemExit(f"unexpected batch of shape {images.shape}")
        # Each batch is timed as it arrives: tf.data can idle for seconds after its last one.
        times.append(time.perf_counter())
        resident.append(process.memory_info().rss / 1e6)
    steady = times[WARM_UP_BATCHES:]
    return {
        "images_per_second": (len(steady) - 1) * BATCH_SIZE / (steady[-1] - steady[0]),
        "images": len(times) * BATCH_SIZE,
        "resident_mb": resident,
    }


if __name__ == "__main__":
    name, mode, *paths = sys.argv[1:]
    print(json.dumps(time_epoch(CONTENDERS[name](paths, mode == "training"))))
