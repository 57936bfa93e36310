"""Train PyTorch models straight from TFRecord files, without TensorFlow.

The names in `__all__` are the public interface. Every submodule is private.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tfbridge import moved, version
from tfbridge.errors import CorruptRecordError, FeatureError, TFBridgeError
from tfbridge.example.decode import decode_example, decode_sequence_example
from tfbridge.example.encode import encode_example, encode_sequence_example
from tfbridge.example.encoded import EncodedImage, RawArray, SerializedTensor
from tfbridge.example.specs import FeatureList, FixedLen, VarLen
from tfbridge.limits import set_limits
from tfbridge.records.format.reading import read_records
from tfbridge.records.format.writer import RecordWriter, ShardedWriter

if TYPE_CHECKING:
    from tfbridge.batches.ragged import Ragged
    from tfbridge.episodes.normalizing import Normalizer
    from tfbridge.loading.dataset import TFRecordShards
    from tfbridge.loading.exports import as_numpy, as_tf_dataset
    from tfbridge.loading.frames import Frames
    from tfbridge.loading.from_tf_data import FromTFData
    from tfbridge.loading.indexed import IndexedShards
    from tfbridge.loading.loader import Loader, create_dataset
    from tfbridge.loading.mix import Mix
    from tfbridge.loading.statistics_files import read_statistics, write_statistics
    from tfbridge.loading.tfds_dataset import TFDSDataset
    from tfbridge.recipes.imagenet import ImageNet
    from tfbridge.recipes.images import Images
    from tfbridge.recipes.tokens import Tokens
    from tfbridge.tools.bench.report import bench_records
    from tfbridge.tools.compiling import compile_kernels
    from tfbridge.tools.corpus.windows import write_windows
    from tfbridge.tools.examine.contact_sheet import write_contact_sheet
    from tfbridge.tools.examine.indexing import build_indexes
    from tfbridge.tools.examine.inspection import inspect_records
    from tfbridge.tools.examine.verification import verify_records
    from tfbridge.tools.images.folders import write_images
    from tfbridge.tools.images.optimizing import optimize_images
    from tfbridge.tools.reshard.rebalancing import rebalance
    from tfbridge.tools.reshard.split import split_records
    from tfbridge.tools.tables.converting import write_records
    from tfbridge.vision.decode import decode_image

__version__ = version.VERSION

moved.install()

__all__ = [
    "CorruptRecordError",
    "EncodedImage",
    "FeatureError",
    "FeatureList",
    "FixedLen",
    "Frames",
    "FromTFData",
    "ImageNet",
    "Images",
    "IndexedShards",
    "Loader",
    "Mix",
    "Normalizer",
    "Ragged",
    "RawArray",
    "RecordWriter",
    "SerializedTensor",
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
    "compile_kernels",
    "create_dataset",
    "decode_example",
    "decode_image",
    "decode_sequence_example",
    "encode_example",
    "encode_sequence_example",
    "inspect_records",
    "optimize_images",
    "read_records",
    "read_statistics",
    "rebalance",
    "set_limits",
    "split_records",
    "verify_records",
    "write_contact_sheet",
    "write_images",
    "write_records",
    "write_statistics",
    "write_windows",
]

# Imported on first use, so that working with files does not wait for torch.
_DEFERRED = {
    "Frames": "tfbridge.loading.frames",
    "Normalizer": "tfbridge.episodes.normalizing",
    "read_statistics": "tfbridge.loading.statistics_files",
    "write_statistics": "tfbridge.loading.statistics_files",
    "FromTFData": "tfbridge.loading.from_tf_data",
    "as_numpy": "tfbridge.loading.exports",
    "as_tf_dataset": "tfbridge.loading.exports",
    "ImageNet": "tfbridge.recipes.imagenet",
    "Images": "tfbridge.recipes.images",
    "IndexedShards": "tfbridge.loading.indexed",
    "Loader": "tfbridge.loading.loader",
    "Mix": "tfbridge.loading.mix",
    "Ragged": "tfbridge.batches.collation",  # Which tells torch.load of it.
    "TFDSDataset": "tfbridge.loading.tfds_dataset",
    "TFRecordShards": "tfbridge.loading.dataset",
    "create_dataset": "tfbridge.loading.loader",
    "decode_image": "tfbridge.vision.decode",
    "Tokens": "tfbridge.recipes.tokens",
    "bench_records": "tfbridge.tools.bench.report",
    "build_indexes": "tfbridge.tools.examine.indexing",
    "compile_kernels": "tfbridge.tools.compiling",
    "inspect_records": "tfbridge.tools.examine.inspection",
    "optimize_images": "tfbridge.tools.images.optimizing",
    "rebalance": "tfbridge.tools.reshard.rebalancing",
    "split_records": "tfbridge.tools.reshard.split",
    "verify_records": "tfbridge.tools.examine.verification",
    "write_contact_sheet": "tfbridge.tools.examine.contact_sheet",
    "write_images": "tfbridge.tools.images.folders",
    "write_records": "tfbridge.tools.tables.converting",
    "write_windows": "tfbridge.tools.corpus.windows",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'tfbridge' has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFERRED[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# So that importing both is enough to load a saved batch or checkpoint.
if sys.modules.get("torch"):
    __getattr__("Ragged")
    __getattr__("Normalizer")
