"""TFDS, told to contact nobody."""

import os

os.environ["NO_GCE_CHECK"] = "true"

import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True

__all__ = ["tfds"]
