"""The earlier names of modules that users' pickles refer to, which must keep importing."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MODULES = {
    "tfbridge.loading.collation": "tfbridge.batches.collation",
    "tfbridge.loading.ragged": "tfbridge.batches.ragged",
    "tfbridge.loading.topology": "tfbridge.distributed.topology",
    "tfbridge.pipeline.epoch_state": "tfbridge.distributed.epoch_state",
    "tfbridge.pipeline.launchers": "tfbridge.distributed.launchers",
    "tfbridge.pipeline.topology": "tfbridge.distributed.topology",
    "tfbridge.text": "tfbridge.recipes",
    "tfbridge.text.tokens": "tfbridge.recipes.tokens",
    "tfbridge.vision.imagenet": "tfbridge.recipes.imagenet",
}


class _Importer:
    """Imports an earlier name as the module that took its place."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


def install() -> None:
    """Make the earlier names importable."""
    sys.meta_path.insert(0, _Importer())
