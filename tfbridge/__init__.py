"""Train PyTorch models straight from TFRecord files, without TensorFlow.

The names in `__all__` are the public interface. Every submodule is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tfbridge.errors import CorruptRecordError, FeatureError, TFBridgeError
from tfbridge.example.decode import decode_example, decode_sequence_example
from tfbridge.example.encode import encode_example, encode_sequence_example
from tfbridge.example.specs import FeatureList, FixedLen, VarLen
from tfbridge.limits import set_limits
from tfbridge.records.sharded_writer import ShardedWriter
from tfbridge.records.stream import read_records
from tfbridge.records.writer import RecordWriter

if TYPE_CHECKING:
    from tfbridge.loading.dataset import TFRecordShards
    from tfbridge.loading.exports import as_numpy, as_tf_dataset
    from tfbridge.loading.from_tf_data import FromTFData
    from tfbridge.loading.indexed import IndexedShards
    from tfbridge.loading.loader import Loader, create_dataset
    from tfbridge.loading.mix import Mix
    from tfbridge.loading.ragged import Ragged
    from tfbridge.loading.tfds_dataset import TFDSDataset
    from tfbridge.text.tokens import Tokens
    from tfbridge.tools.bench import bench_records
    from tfbridge.tools.contact_sheet import write_contact_sheet
    from tfbridge.tools.images import write_images
    from tfbridge.tools.indexing import build_indexes
    from tfbridge.tools.inspection import inspect_records
    from tfbridge.tools.optimizing import optimize_images
    from tfbridge.tools.rebalancing import rebalance
    from tfbridge.tools.split import split_records
    from tfbridge.tools.verification import verify_records
    from tfbridge.tools.windows import write_windows
    from tfbridge.vision.decode import decode_image
    from tfbridge.vision.imagenet import ImageNet

__version__ = "0.1.0"

__all__ = [
    "CorruptRecordError",
    "FeatureError",
    "FeatureList",
    "FixedLen",
    "FromTFData",
    "ImageNet",
    "IndexedShards",
    "Loader",
    "Mix",
    "Ragged",
    "RecordWriter",
    "ShardedWriter",
    "TFBridgeError",
    "TFDSDataset",
    "TFRecordShards",
    "Tokens",
    "VarLen",
    "as_numpy",
    "as_tf_dataset",
    "bench_records",
    "build_indexes",
    "create_dataset",
    "decode_example",
    "decode_image",
    "decode_sequence_example",
    "encode_example",
    "encode_sequence_example",
    "inspect_records",
    "optimize_images",
    "read_records",
    "rebalance",
    "set_limits",
    "split_records",
    "verify_records",
    "write_contact_sheet",
    "write_images",
    "write_windows",
]

# Imported on first use, so that working with files does not wait for torch.
_DEFERRED = {
    "FromTFData": "tfbridge.loading.from_tf_data",
    "as_numpy": "tfbridge.loading.exports",
    "as_tf_dataset": "tfbridge.loading.exports",
    "ImageNet": "tfbridge.vision.imagenet",
    "IndexedShards": "tfbridge.loading.indexed",
    "Loader": "tfbridge.loading.loader",
    "Mix": "tfbridge.loading.mix",
    "Ragged": "tfbridge.loading.ragged",
    "TFDSDataset": "tfbridge.loading.tfds_dataset",
    "TFRecordShards": "tfbridge.loading.dataset",
    "create_dataset": "tfbridge.loading.loader",
    "decode_image": "tfbridge.vision.decode",
    "Tokens": "tfbridge.text.tokens",
    "bench_records": "tfbridge.tools.bench",
    "build_indexes": "tfbridge.tools.indexing",
    "inspect_records": "tfbridge.tools.inspection",
    "optimize_images": "tfbridge.tools.optimizing",
    "rebalance": "tfbridge.tools.rebalancing",
    "split_records": "tfbridge.tools.split",
    "verify_records": "tfbridge.tools.verification",
    "write_contact_sheet": "tfbridge.tools.contact_sheet",
    "write_images": "tfbridge.tools.images",
    "write_windows": "tfbridge.tools.windows",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'tfbridge' has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFERRED[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
