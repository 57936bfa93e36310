"""Finding the TFRecord files that a user names."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from tfbridge.records.format import framing
from tfbridge.storage.discovery import Paths, find_files


def find_shards(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[str]:
    """`find_files`, with a warning where a directory's marker or sidecar holds records."""
    return find_files(paths, storage_options, _warn_if_records)


def _warn_if_records(path: str) -> None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if framing.starts_with_header(file.read(framing.HEADER.size)):
            warnings.warn(
                f"{path} holds records but is named like a marker or sidecar, so it is "
                "passed over. To read it, name the files with a glob or a list.",
                stacklevel=2,
            )
