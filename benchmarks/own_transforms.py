"""Each loader that runs a PyTorch user's transform, as an endless stream of batches."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import transforms
from workloads import Workload, cores

Batches = Iterator[dict[str, Any]]


def endless(loader: Any) -> Batches:
    """Of several views, only the first is passed on, though all are made."""
    for epoch in itertools.count():
        getattr(getattr(loader, "dataset", None), "set_epoch", int)(epoch)
        for images, labels in loader:
            yield {"image": images[0] if isinstance(images, list) else images, "label": labels}


def with_images(work: Workload, files: list[str]) -> Batches:
    from torch.utils.data import DataLoader

    from tfbridge import Images, TFRecordShards

    recipe = Images(transforms.named(work.transform))
    options = {"batch_size": work.batch_size, "shuffle": work.shuffle}
    return endless(DataLoader(TFRecordShards(files, transform=recipe, **options), batch_size=None))


class InMemory:
    """What `ImageFolder` does, spared the reading of files."""

    def __init__(self, files: list[str], transform: Any = None) -> None:
        from tfbridge import decode_example, read_records

        self.transform, self._records, distinct = transform, [], {}
        for example in map(decode_example, read_records(files)):
            image, label = example["image/encoded"][0], int(example["image/class/label"][0]) - 1
            self._records.append((distinct.setdefault(image, image), label))

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, number: int) -> tuple[Any, int]:
        from PIL import Image

        encoded, label = self._records[number]
        image = Image.open(io.BytesIO(encoded)).convert("RGB")
        if isinstance(self.transform, list):
            return [view(image) for view in self.transform], label
        return self.transform(image), label


def with_pillow(work: Workload, files: list[str]) -> Batches:
    from torch.utils.data import DataLoader

    dataset = InMemory(files, transforms.named(work.transform))
    workers = {"num_workers": cores(), "multiprocessing_context": "fork"}
    return endless(
        DataLoader(dataset, work.batch_size, work.shuffle, persistent_workers=True, **workers)
    )


def with_timm(work: Workload, files: list[str]) -> Batches:
    """Its workers give uint8, which it normalises and erases by the batch."""
    import torch
    from timm.data import create_loader

    options = {**transforms.TIMM_OPTIONS[work.transform], "device": torch.device("cpu")}
    options["use_prefetcher"] = True
    return endless(
        create_loader(InMemory(files), 224, work.batch_size, num_workers=cores(), **options)
    )


def with_antialiasing_dali(work: Workload, files: list[str], indexes: list[str]) -> Batches:
    from nvidia.dali import fn, pipeline_def, tfrecord, types

    features = {
        "image/encoded": tfrecord.FixedLenFeature([], tfrecord.string, ""),
        "image/class/label": tfrecord.FixedLenFeature([], tfrecord.int64, 0),
    }

    @pipeline_def(batch_size=work.batch_size, num_threads=cores(), device_id=None)
    def pipeline() -> tuple[Any, ...]:
        order = {"random_shuffle": work.shuffle, "initial_fill": 1000}
        example = fn.readers.tfrecord(path=files, index_path=indexes, features=features, **order)
        encoded = example["image/encoded"]
        if work.shuffle:
            shape = {"random_area": (0.08, 1), "random_aspect_ratio": (3 / 4, 4 / 3)}
            crop, mirror = fn.decoders.image_random_crop(encoded, **shape), fn.random.coin_flip()
            image = fn.resize(
                crop, size=(224, 224), interp_type=types.INTERP_LINEAR, antialias=True
            )
        else:
            how = {"interp_type": types.INTERP_CUBIC, "antialias": True, "crop": (224, 224)}
            image = fn.resize_crop_mirror(fn.decoders.image(encoded), resize_shorter=256, **how)
            mirror = 0
        mean, std = ([255 * value for value in own] for own in (transforms.MEAN, transforms.STD))
        normalised = fn.crop_mirror_normalize(image, mean=mean, std=std, mirror=mirror)
        return normalised, example["image/class/label"] - 1

    running = pipeline()
    running.build()
    while True:
        yield dict(zip(("image", "label"), running.run()))


def write_ffcv_store(files: list[str], path: Path) -> None:
    """Store the images of some shards, at their size and at quality 90, in FFCV's format."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    fields = {"image": RGBImageField(write_mode="jpg", jpeg_quality=90), "label": IntField()}
    DatasetWriter(str(path), fields, num_workers=cores()).from_indexed_dataset(
        InMemory(files, np.array)
    )


def with_ffcv(work: Workload, files: list[str]) -> Batches:
    """It gives uint8 in HWC order, in buffers of its own that it uses again."""
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, Squeeze, ToTensor

    images = [RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip(), ToTensor()]
    pipelines = {"image": images, "label": [IntDecoder(), ToTensor(), Squeeze()]}
    options = {"os_cache": True, "order": OrderOption.RANDOM, "pipelines": pipelines}
    return endless(Loader(files[0], work.batch_size, cores(), **options))
