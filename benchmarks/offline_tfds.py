"""Import TFDS so that it contacts no server."""

import os

os.environ["NO_GCE_CHECK"] = "true"

import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True

__all__ = ["tfds", "written"]


def written(
    builder_class: type, data_dir: os.PathLike[str], num_shards: int
) -> tfds.core.DatasetBuilder:
    """Write a builder's dataset as TFRecord, and return the builder."""
    builder = builder_class(data_dir=data_dir, file_format="tfrecord")
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=num_shards)
    builder.download_and_prepare(download_config=config)
    return builder
