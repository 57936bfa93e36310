"""Finding the TFRecord files that a user names."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Mapping
from typing import Any

from tfbridge.records.format import framing
from tfbridge.storage.discovery import find_files
from tfbridge.storage.files import Paths
from tfbridge.storage.location import Location


def find_shards(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """`find_files`, with a warning where a directory's marker or sidecar holds records."""
    return find_files(paths, storage_options, _warn_if_records)


def _warn_if_records(path: Location) -> None:
    if not os.path.isfile(path):  # Remote sidecars are not worth a request each.
        return
    with contextlib.suppress(OSError), path.open(framing.HEADER.size) as file:
        if framing.starts_with_header(file.read(framing.HEADER.size)):
            warnings.warn(
                f"{path} holds records but is named like a marker or sidecar, so it is "
                "passed over. To read it, name the files with a glob or a list.",
                stacklevel=2,
            )
