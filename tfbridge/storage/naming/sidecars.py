"""Telling which names in a listing are not data.

A marker is a file that a job leaves beside its output, such as _SUCCESS. A sidecar is a file that
describes others, such as an index or a list of labels. Only names are looked at, so that a listing
is all that it takes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TypeVar

Name = TypeVar("Name", bound=str)

SPEC_SUFFIX = ".spec"  # TF-Agents describes FILE in FILE.spec, which is itself a TFRecord file.
TABLE_SUFFIX = ".parquet"  # img2dataset describes each shard in one.

_MARKER_SUFFIXES = "_$folder$", ".crc"  # The first stands for a directory in a bucket.
_MARKER = re.compile(
    r"_[A-Z][A-Z_]{2,}|_SUCCESS\..*|_(started|committed)_[^.]*|_(common_)?metadata"
)
_WORK_DIRECTORY = re.compile(
    r"_(temporary|tmp|logs|delta_log|spark_metadata)|__magic.*|beam-temp-.*"
)
_AUXILIARY_DIRECTORY = re.compile(
    r"_(logs|delta_log|spark_metadata|_pycache__)|(.*[_-])?(idx|index|indexes)"
)
_SIDECAR_SUFFIXES = (
    ".json",
    ".pbtxt",
    ".idx",
    ".index",
    ".tfindex",
    ".tfbindex",
    ".md5",
    ".sha256",
    SPEC_SUFFIX,
)
# A note is a list of labels or a licence. Checking the suffix first saves most of the matching.
_NOTE_SUFFIXES = ".txt", ".md", "license"
_NOTE = re.compile(r"(.*[._-])?(labels?|label_?map|classes|synsets?)\.txt|license(\.txt|\.md)?")
_SHARD_NAME = re.compile(r"\.tfrec|\d-of-\d", re.IGNORECASE)
_DESCRIPTION = re.compile(r"_+(metadata|schema|manifest|header|stats)\.", re.IGNORECASE)


def is_marker(name: str) -> bool:
    """Return whether Hadoop, Spark or Databricks leave a file of this name beside their output."""
    return name.endswith(_MARKER_SUFFIXES) or (name[:1] == "_" and bool(_MARKER.fullmatch(name)))


def is_work_directory(name: str) -> bool:
    """Return whether a job keeps its logs or its uncommitted output in a directory of this name."""
    return bool(_WORK_DIRECTORY.fullmatch(name))


def is_auxiliary_directory(name: str) -> bool:
    """Return whether a directory of this name holds no data, so ignoring it needs no warning."""
    return bool(_AUXILIARY_DIRECTORY.fullmatch(name))


def is_sidecar(name: str) -> bool:
    """Return whether this names metadata, an index, a checksum, a list of labels or a licence."""
    name = name.lower()
    if name.endswith(_SIDECAR_SUFFIXES):
        return True
    return name.endswith(_NOTE_SUFFIXES) and bool(_NOTE.fullmatch(name))


def classify_files(
    paths: Iterable[Name], has_sidecars: bool
) -> tuple[list[Name], list[Name], list[Name]]:
    """Divide files into three lists: the data, the doubtful ones, and the markers and sidecars.

    Without `has_sidecars`, files that are named like sidecars count as data.

    A name that starts with an underscore is data if it is like a shard's or ends as other data
    does, as AudioSet's _0.tfrecord does. Any other is doubtful: Hadoop hides files that way.
    """
    data, underscored, specs, others = _divide_by_name(paths, has_sidecars)
    doubtful = []
    if underscored:
        data_extensions = {path.rpartition(".")[2] for path in data}
        for path in underscored:
            name = path.rpartition("/")[2]
            if is_marker(name):
                others.append(path)
            elif _is_named_like_data(name, data_extensions):
                data.append(path)
            else:
                doubtful.append(path)
    if specs:
        describable = set(map(str, data + doubtful))
        for path in specs:
            described = path[: -len(SPEC_SUFFIX)]
            if described in describable or described.endswith((".tfrecord", ".tfrecords")):
                others.append(path)
            else:  # By itself, train.spec may well hold spectrograms.
                data.append(path)
    return data, doubtful, others


def _divide_by_name(
    paths: Iterable[Name], has_sidecars: bool
) -> tuple[list[Name], list[Name], list[Name], list[Name]]:
    """Divide files into data, names that start with an underscore, .spec files, and no data.

    What the middle two are depends on the other files.
    """
    ignored_suffixes: tuple[str, ...] = _MARKER_SUFFIXES
    if has_sidecars:
        ignored_suffixes += _SIDECAR_SUFFIXES
    data = []
    underscored = []
    specs = []
    others = []
    for path in paths:
        name = path.rpartition("/")[2].lower()
        if name.endswith(ignored_suffixes):
            if name.endswith(SPEC_SUFFIX):
                specs.append(path)
            else:
                others.append(path)
        elif has_sidecars and name.endswith(_NOTE_SUFFIXES) and _NOTE.fullmatch(name):
            others.append(path)
        elif name[0] == "_":
            underscored.append(path)
        else:
            data.append(path)
    return data, underscored, specs, others


def _is_named_like_data(name: str, data_extensions: set[str]) -> bool:
    if _SHARD_NAME.search(name):
        return True
    has_data_extension = "." in name and name.rpartition(".")[2] in data_extensions
    return has_data_extension and not _DESCRIPTION.match(name)
