"""The names that pickles from earlier versions use, and what each stands for now.

New pickles name the public `tfbridge.X` (see `pickling.py`), so this table should not grow.

A pickled dataset also names many private classes that no longer exist. Each of those opens as an
`OldObject`, from which `datasets/old_pickles.py` builds the dataset anew.
"""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MARKERS = {
    "Row": "Row",
    "ListRow": "ListRow",
    "OpenExample": "OpenExample",
    "Loose": "VariableSizeTensor",
    "Whole": "AtomicList",
    "_InTransit": "PickledByValue",
    "_restored": "restore_tensor",
}
_IMAGENET = {"ImageNet": "ImageNet", "_Unchosen": "errors.DefaultInt"}

# For each module that is gone, the names that live on. The new names follow "tfbridge.".
_REMOVED_MODULES: dict[str, dict[str, str]] = {
    "loading.collation": _MARKERS,
    "loading.dataset": {"TFRecordShards": "TFRecordShards"},
    "loading.frames": {"Frames": "Frames"},
    "loading.from_tf_data": {"FromTFData": "FromTFData"},
    "loading.indexed": {"IndexedShards": "IndexedShards"},
    "loading.loader": {"Loader": "Loader", "_Place": "datasets.loader._Place"},
    "loading.mix": {"Mix": "Mix"},
    "loading.ragged": {"Ragged": "Ragged"},
    "loading.tfds_dataset": {"TFDSDataset": "TFDSDataset", "DatasetInfo": "DatasetInfo"},
    "loading.tfds_metadata": {"DatasetInfo": "DatasetInfo"},
    "loading.topology": {"RankInfo": "RankInfo"},
    "loading.viewing.columns": {"RecordColumns": "datasets.sampling.columns.RecordColumns"},
    "pipeline.epoch_state": {
        "EpochState": "distributed.epoch_state.EpochState",
        "Moment": "distributed.epoch_state.EpochSnapshot",
    },
    "pipeline.launchers": {"Rank": "distributed.launchers.Rank"},
    "pipeline.steps": {"Batching": "pipeline.batching.Batching"},
    "pipeline.topology": {"Placement": "distributed.topology.Placement", "RankInfo": "RankInfo"},
    "plan.views": {
        "Lengths": "plan.sampling.Lengths",
        "View": "plan.sampling.Sampling",
        "Viewed": "plan.sampling.SampledOrder",
    },
    "recipes.imagenet": _IMAGENET,
    "recipes.images": {"Images": "Images"},
    "recipes.tokens": {"Tokens": "Tokens"},
    "text.tokens": {"Tokens": "Tokens"},
    "vision.imagenet": _IMAGENET,
}

# Nothing lives on from these modules and packages, nor from any other module in the packages.
_REMOVED_ENTIRELY = (
    *("loading", "recipes", "vision", "records.format.indexes", "backends.interface"),
    *("backends.augment", "pipeline.frames", "pipeline.caching", "pipeline.decoders"),
    *("pipeline.mapping", "pipeline.mixing", "pipeline.parts", "pipeline.pipeline"),
    *("pipeline.skipping", "pipeline.sources", "pipeline.transforms"),
    *("episodes.readings", "episodes.results", "episodes.standardising", "episodes.tables"),
    *("episodes.index.columns", "episodes.index.store", "episodes.index.stored"),
)

# These modules still exist. One that lacks an old name calls `keep_old_names`.
_RENAMED_IN_MODULE: dict[str, dict[str, str]] = {
    "batches.ragged": {"Ragged": "Ragged"},
    "episodes.normalizing": {"Normalizer": "Normalizer"},
    "batches.collation": _MARKERS,
    "distributed.epoch_state": {"Moment": "distributed.epoch_state.EpochSnapshot"},
    "features.feature_trees": {"Reading": "features.feature_trees.LeafTree"},
    "features.fields": {"Form": "features.fields.TensorSpec"},
    "features.leaves": {"Steps": "features.leaves.FeatureListLeaf"},
    "images.augment.decoder": {"_PythonSteps": "images.augment.decoder.PythonSteps"},
    "records.sources.catalog": {
        "Stretch": "records.sources.catalog.ShardSlice",
        "Stretches": "records.sources.catalog.ShardSlices",
    },
}


class OldObject:
    """An unpickled object of a class that no longer exists. It only holds what was stored.

    Its attributes are the stored ones. `args` has the fields of a named tuple.
    """

    args: tuple[Any, ...]

    def __new__(cls, *args: Any) -> OldObject:
        instance = super().__new__(cls)
        instance.args = args
        return instance

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the pickled {type(self).__name__} has no {name}")


def install() -> None:
    """Make the modules that are gone importable."""
    sys.meta_path.insert(0, _RemovedModuleImporter())


def keep_old_names(module_name: str) -> None:
    """Let a module that still exists answer to the old names of its classes."""
    new_names = _RENAMED_IN_MODULE[module_name.removeprefix("tfbridge.")]

    def find(name: str) -> Any:
        if name not in new_names:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return _resolve(new_names[name])

    vars(sys.modules[module_name])["__getattr__"] = find


def with_old_names(definition: Any) -> list[Any]:
    """Return what torch's `add_safe_globals` needs to know a public class by any of its names."""
    name = definition.__name__
    old_names = [
        f"tfbridge.{module}.{old_name}"
        for module, new_names in (*_REMOVED_MODULES.items(), *_RENAMED_IN_MODULE.items())
        for old_name, new_name in new_names.items()
        if new_name == name
    ]
    return [definition, *((definition, old_name) for old_name in old_names)]


class _RemovedModuleImporter:
    """Imports a module that is gone as one that looks each name up when it is asked for."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not name.startswith("tfbridge."):
            return None
        module = name.removeprefix("tfbridge.")
        is_removed = any(f"{module}.".startswith(f"{gone}.") for gone in _REMOVED_ENTIRELY)
        if not (is_removed or module in _REMOVED_MODULES):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new_names = _REMOVED_MODULES.get(module.__name__.removeprefix("tfbridge."), {})
        vars(module)["__getattr__"] = functools.partial(_find_in_removed_module, new_names)


def _find_in_removed_module(new_names: dict[str, str], name: str) -> Any:
    if name.startswith("__"):  # Tools that inspect every module ask for these.
        raise AttributeError(name)
    return _resolve(new_names[name]) if name in new_names else type(name, (OldObject,), {})


def _resolve(new_name: str) -> Any:
    module, _, name = f"tfbridge.{new_name}".rpartition(".")
    return getattr(importlib.import_module(module), name)
