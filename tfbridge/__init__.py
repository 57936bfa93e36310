"""Train PyTorch models straight from TFRecord files, without TensorFlow.

The names in `__all__` are the public interface. Every submodule is private.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from tfbridge import importing, moved, version
from tfbridge.errors import CorruptRecordError, FeatureError, TFBridgeError
from tfbridge.example.decode import decode_example, decode_sequence_example
from tfbridge.example.encode import encode_example, encode_sequence_example
from tfbridge.example.encoded import EncodedImage, RawArray, SerializedTensor
from tfbridge.example.specs import FeatureList, FixedLen, VarLen
from tfbridge.limits import set_limits
from tfbridge.records.format.reading import read_records
from tfbridge.writing.writers import RecordWriter, ShardedWriter

if TYPE_CHECKING:
    from tfbridge.batches.ragged import Ragged
    from tfbridge.datasets.create_dataset import create_dataset
    from tfbridge.datasets.exports import as_numpy, as_tf_dataset
    from tfbridge.datasets.from_tf_data import FromTFData
    from tfbridge.datasets.indexed import IndexedShards
    from tfbridge.datasets.loader import Loader
    from tfbridge.datasets.mix import Mix
    from tfbridge.datasets.shards import TFRecordShards
    from tfbridge.datasets.tfds_dataset import TFDSDataset
    from tfbridge.episodes.dataset import Frames
    from tfbridge.episodes.normalizing import Normalizer
    from tfbridge.episodes.statistics_files import read_statistics, write_statistics
    from tfbridge.images.augment.recipe import Images
    from tfbridge.images.clips.recipe import Clips
    from tfbridge.images.codecs.decode import decode_image
    from tfbridge.images.imagenet.recipe import ImageNet
    from tfbridge.images.targets.specs import Boxes, Masks
    from tfbridge.text.recipe import Tokens
    from tfbridge.tools.bench.report import bench_records
    from tfbridge.tools.compile.compiling import compile_kernels
    from tfbridge.tools.convert.converting import write_records
    from tfbridge.tools.images.folders import write_images
    from tfbridge.tools.index.indexing import build_indexes
    from tfbridge.tools.inspect.contact_sheet import write_contact_sheet
    from tfbridge.tools.inspect.inspection import inspect_records
    from tfbridge.tools.optimize.optimizing import optimize_images
    from tfbridge.tools.rebalance.rebalancing import rebalance
    from tfbridge.tools.rlds.episodes import write_episodes
    from tfbridge.tools.split.splitting import split_records
    from tfbridge.tools.verify.verification import verify_records
    from tfbridge.tools.windows.windows import write_windows

__version__ = version.VERSION

moved.install()

__all__ = [
    "Boxes",
    "Clips",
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
    "Masks",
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
    "write_episodes",
    "write_images",
    "write_records",
    "write_statistics",
    "write_windows",
]

# Imported on first use, so that working with files does not wait for torch.
_DEFERRED = {
    "Frames": "tfbridge.episodes.dataset",
    "Normalizer": "tfbridge.episodes.normalizing",
    "read_statistics": "tfbridge.episodes.statistics_files",
    "write_statistics": "tfbridge.episodes.statistics_files",
    "FromTFData": "tfbridge.datasets.from_tf_data",
    "as_numpy": "tfbridge.datasets.exports",
    "as_tf_dataset": "tfbridge.datasets.exports",
    "ImageNet": "tfbridge.images.imagenet.recipe",
    "Images": "tfbridge.images.augment.recipe",
    "Boxes": "tfbridge.images.targets.specs",
    "Masks": "tfbridge.images.targets.specs",
    "Clips": "tfbridge.images.clips.recipe",
    "IndexedShards": "tfbridge.datasets.indexed",
    "Loader": "tfbridge.datasets.loader",
    "Mix": "tfbridge.datasets.mix",
    "Ragged": "tfbridge.batches.ragged",
    "TFDSDataset": "tfbridge.datasets.tfds_dataset",
    "TFRecordShards": "tfbridge.datasets.shards",
    "create_dataset": "tfbridge.datasets.create_dataset",
    "decode_image": "tfbridge.images.codecs.decode",
    "Tokens": "tfbridge.text.recipe",
    "bench_records": "tfbridge.tools.bench.report",
    "build_indexes": "tfbridge.tools.index.indexing",
    "compile_kernels": "tfbridge.tools.compile.compiling",
    "inspect_records": "tfbridge.tools.inspect.inspection",
    "optimize_images": "tfbridge.tools.optimize.optimizing",
    "rebalance": "tfbridge.tools.rebalance.rebalancing",
    "split_records": "tfbridge.tools.split.splitting",
    "verify_records": "tfbridge.tools.verify.verification",
    "write_contact_sheet": "tfbridge.tools.inspect.contact_sheet",
    "write_episodes": "tfbridge.tools.rlds.episodes",
    "write_images": "tfbridge.tools.images.folders",
    "write_records": "tfbridge.tools.convert.converting",
    "write_windows": "tfbridge.tools.windows.windows",
}
# Users get objects of these kinds but never construct them. Pickles find them here.
_DEFERRED.update(
    AtomicList="tfbridge.batches.nesting",
    DatasetInfo="tfbridge.datasets.tfds_metadata",
    ListRow="tfbridge.batches.markers",
    OpenExample="tfbridge.batches.markers",
    PickledByValue="tfbridge.batches.markers",
    RankInfo="tfbridge.distributed.topology",
    Row="tfbridge.batches.markers",
    VariableSizeTensor="tfbridge.batches.markers",
    restore_tensor="tfbridge.batches.markers",
)


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'tfbridge' has no attribute {name!r}")
    return getattr(importing.import_without_gc(_DEFERRED[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# So that importing both is enough to load a saved batch or checkpoint.
if sys.modules.get("torch"):
    __getattr__("Ragged")
    __getattr__("Normalizer")
