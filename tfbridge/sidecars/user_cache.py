"""The user's cache directory."""

from __future__ import annotations

import os

import platformdirs

from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location


def user_cache() -> Location:
    """Return the directory in which sidecars and downloads are kept by default."""
    directory = os.environ.get("TFBRIDGE_CACHE") or platformdirs.user_cache_dir("tfbridge")
    return LocalPath(os.path.expanduser(directory))
