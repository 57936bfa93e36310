"""Importing large modules quickly."""

from __future__ import annotations

import gc
import importlib
import sys
from types import ModuleType


def import_without_gc(name: str) -> ModuleType:
    """Import a module with the garbage collector paused.

    Importing makes many lasting objects, and the collections that they set off walk all of torch's.
    """
    if name in sys.modules or not gc.isenabled():
        return importlib.import_module(name)
    gc.disable()
    try:
        module = importlib.import_module(name)
        _move_objects_to_oldest_generation()
        return module
    finally:
        gc.enable()


def _move_objects_to_oldest_generation() -> None:
    """Spare the new objects the two collections that would move them there."""
    if gc.get_freeze_count() == 0:  # What the program has frozen must stay so.
        gc.freeze()
        gc.unfreeze()
