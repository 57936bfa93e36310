"""Each loader that runs a PyTorch user's transform, as an endless stream of batches."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from generating.images import IMAGE, LABEL
from measuring.batches import Batches, endless
from measuring.machine import count_cores

import tfbridge
from baselines.transforms import MEAN, SIDE, STD, TIMM_OPTIONS, make_transform
from baselines.workloads import SHORT_SIDE, Workload, text_indexes

if TYPE_CHECKING:
    from nvidia.dali.data_node import DataNode
    from torch.utils.data import DataLoader

DALI_SHUFFLE_BUFFER = 1000


def with_images(work: Workload, files: list[str]) -> Batches:
    from torch.utils.data import DataLoader

    recipe = tfbridge.Images(make_transform(work.transform))
    dataset = tfbridge.TFRecordShards(
        files, transform=recipe, batch_size=work.batch_size, shuffle=work.shuffle
    )
    return endless(DataLoader(dataset, batch_size=None))


class InMemoryImages:
    """Does what `ImageFolder` does, but is spared the reading of files."""

    def __init__(self, files: list[str], transform: Callable | list | None = None) -> None:
        self.transform = transform
        self._records = []
        distinct: dict[bytes, bytes] = {}  # A repeated image is held only once.
        for example in map(tfbridge.decode_example, tfbridge.read_records(files)):
            image = example[IMAGE][0]
            label = int(example[LABEL][0]) - 1
            self._records.append((distinct.setdefault(image, image), label))

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, number: int) -> tuple[object, int]:
        from PIL import Image

        encoded, label = self._records[number]
        image = Image.open(io.BytesIO(encoded)).convert("RGB")
        if isinstance(self.transform, list):
            return [make_view(image) for make_view in self.transform], label
        return self.transform(image), label


def load_in_workers(dataset: object, batch_size: int, shuffle: bool = False) -> DataLoader:
    """Return a DataLoader with a persistent worker for each core."""
    from torch.utils.data import DataLoader

    return DataLoader(
        dataset,
        batch_size,
        shuffle,
        num_workers=count_cores(),
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def with_pillow(work: Workload, files: list[str]) -> Batches:
    dataset = InMemoryImages(files, make_transform(work.transform))
    return endless(load_in_workers(dataset, work.batch_size, work.shuffle))


def with_timm(work: Workload, files: list[str]) -> Batches:
    """Load with timm, whose workers give uint8, which it normalises and erases by the batch."""
    import torch
    from timm.data import create_loader

    options = {**TIMM_OPTIONS[work.transform], "use_prefetcher": True}
    loader = create_loader(
        InMemoryImages(files),
        SIDE,
        work.batch_size,
        num_workers=count_cores(),
        device=torch.device("cpu"),
        **options,
    )
    return endless(loader)


def read_with_dali(
    files: list[str], features: Mapping[str, tuple], shuffle: bool, buffer_size: int
) -> dict[str, DataNode]:
    """Add a reader to the DALI pipeline being defined. `features` gives shapes and dtypes."""
    from nvidia.dali import fn, tfrecord

    defaults = {"string": "", "int64": 0, "float32": 0.0}
    specs = {
        key: tfrecord.FixedLenFeature(list(shape), getattr(tfrecord, dtype), defaults[dtype])
        for key, (shape, dtype) in features.items()
    }
    return fn.readers.tfrecord(
        path=files,
        index_path=text_indexes(files),
        features=specs,
        random_shuffle=shuffle,
        initial_fill=buffer_size,
    )


def run_dali(define_outputs: Callable[[], dict[str, DataNode]], batch_size: int) -> Batches:
    """Build a DALI pipeline on the CPU, with a thread for each core, and yield its batches."""
    from nvidia.dali import Pipeline

    pipeline = Pipeline(batch_size, num_threads=count_cores(), device_id=None)
    with pipeline:
        outputs = define_outputs()
        pipeline.set_outputs(*outputs.values())
    pipeline.build()
    while True:
        # Left in DALI's own buffers: its iterator for PyTorch would copy each batch as well.
        yield dict(zip(outputs, pipeline.run()))


def with_antialiasing_dali(work: Workload, files: list[str]) -> Batches:
    from nvidia.dali import fn, types

    def define_outputs() -> dict[str, DataNode]:
        features = {IMAGE: ((), "string"), LABEL: ((), "int64")}
        example = read_with_dali(files, features, work.shuffle, DALI_SHUFFLE_BUFFER)
        if work.shuffle:
            crop = fn.decoders.image_random_crop(
                example[IMAGE], random_area=(0.08, 1), random_aspect_ratio=(3 / 4, 4 / 3)
            )
            image = fn.resize(
                crop, size=(SIDE, SIDE), interp_type=types.INTERP_LINEAR, antialias=True
            )
            mirror = fn.random.coin_flip()
        else:
            image = fn.resize_crop_mirror(
                fn.decoders.image(example[IMAGE]),
                resize_shorter=SHORT_SIDE,
                crop=(SIDE, SIDE),
                interp_type=types.INTERP_CUBIC,
                antialias=True,
            )
            mirror = 0
        mean = [255 * value for value in MEAN]
        std = [255 * value for value in STD]
        normalised = fn.crop_mirror_normalize(image, mean=mean, std=std, mirror=mirror)
        return {"image": normalised, "label": example[LABEL] - 1}

    return run_dali(define_outputs, work.batch_size)


def write_ffcv_store(files: list[str], path: str) -> None:
    """Store the images of some shards, at their size and at quality 90, in FFCV's format."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    fields = {"image": RGBImageField(write_mode="jpg", jpeg_quality=90), "label": IntField()}
    writer = DatasetWriter(path, fields, num_workers=count_cores())
    writer.from_indexed_dataset(InMemoryImages(files, np.array))


def with_ffcv(work: Workload, files: list[str]) -> Batches:
    """Load with FFCV, which gives uint8 in HWC order, in buffers that it uses again."""
    from ffcv.fields.decoders import IntDecoder, RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip, Squeeze, ToTensor

    decoder = RandomResizedCropRGBImageDecoder((SIDE, SIDE))
    pipelines = {
        "image": [decoder, RandomHorizontalFlip(), ToTensor()],
        "label": [IntDecoder(), ToTensor(), Squeeze()],
    }
    loader = Loader(
        files[0],
        work.batch_size,
        count_cores(),
        os_cache=True,
        order=OrderOption.RANDOM,
        pipelines=pipelines,
    )
    return endless(loader)
