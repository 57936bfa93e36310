"""`create_dataset`: a `Loader` of ImageNet shards, as TensorFlow programs expect it."""

from __future__ import annotations

from typing import Any

from tfbridge.datasets.loader import Loader
from tfbridge.datasets.shards import TFRecordShards
from tfbridge.images.imagenet.recipe import ImageNet
from tfbridge.storage.discovery import Paths


def create_dataset(
    data_dir: Paths,
    batch_size: int,
    preprocessing: str = "resnet",
    validation: bool = False,
    **options: Any,
) -> Loader:
    """Return TensorFlow's ImageNet input: full batches of float32 HWC images, one-hot labels.

    Args:
        data_dir: the shards, named in any of the ways of `TFRecordShards`.
        batch_size: records in each of this rank's batches.
        preprocessing: "resnet", "imagenet" or "darknet", as for `ImageNet`.
        validation: keep the order and take centre crops. Otherwise it shuffles and augments.
        options: further keywords of `TFRecordShards`, such as `seed`.
    """
    recipe = ImageNet(preprocessing, train=not validation, layout="HWC", one_hot=True)
    options = {"shuffle": not validation, "remainder": "drop", **options}
    return Loader(TFRecordShards(data_dir, transform=recipe, batch_size=batch_size, **options))
