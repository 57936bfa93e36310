"""Which names in a listing are not data: the markers of jobs, and files that describe others.

Only names are looked at, so that a listing is all that it takes.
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
_ASIDE = re.compile(r"_(logs|delta_log|spark_metadata|_pycache__)|(.*[_-])?(idx|index|indexes)")
_SIDECAR_SUFFIXES = (
    *(".json", ".pbtxt", ".idx", ".index", ".tfindex", ".tfbindex"),
    *(".md5", ".sha256"),
)
_NOTE_SUFFIXES = ".txt", ".md", "license"
_NOTE = re.compile(r"(.*[._-])?(labels?|label_?map|classes|synsets?)\.txt|license(\.txt|\.md)?")
_SHARD_NAME = re.compile(r"\.tfrec|\d-of-\d", re.IGNORECASE)
_DESCRIPTION = re.compile(r"_+(metadata|schema|manifest|header|stats)\.", re.IGNORECASE)


def is_marker(name: str) -> bool:
    """Whether Hadoop, Spark or Databricks leave a file of this name beside their output."""
    return name.endswith(_MARKER_SUFFIXES) or (name[:1] == "_" and bool(_MARKER.fullmatch(name)))


def is_work_directory(name: str) -> bool:
    """Whether a job keeps its logs or its uncommitted output in a directory of this name."""
    return bool(_WORK_DIRECTORY.fullmatch(name))


def is_aside(name: str) -> bool:
    """Whether a directory of this name is known to hold no data, so that nobody need be told."""
    return bool(_ASIDE.fullmatch(name))


def is_sidecar(name: str) -> bool:
    """Whether this is the name of metadata, an index, a checksum, a label list or a licence."""
    name = name.lower()
    return name.endswith((*_SIDECAR_SUFFIXES, SPEC_SUFFIX)) or (
        name.endswith(_NOTE_SUFFIXES) and bool(_NOTE.fullmatch(name))
    )


def sift(paths: Iterable[Name], has_sidecars: bool) -> tuple[list[Name], list[Name], list[Name]]:
    """Divide files into the data, the doubtful, and the markers and sidecars.

    A name that starts with an underscore is data if it is like a shard's or ends as other data
    does, as AudioSet's _0.tfrecord does. Any other is doubtful: Hadoop hides files that way.
    """
    suffixes = _MARKER_SUFFIXES + (*_SIDECAR_SUFFIXES, SPEC_SUFFIX) * has_sidecars
    notes = _NOTE_SUFFIXES * has_sidecars
    data, others, underscored, specs = (list[Name]() for _ in range(4))
    for path in paths:
        name = path.rpartition("/")[2].lower()
        if name.endswith(suffixes):
            (specs if name.endswith(SPEC_SUFFIX) else others).append(path)
        elif name.endswith(notes) and _NOTE.fullmatch(name):
            others.append(path)
        else:
            (underscored if name[0] == "_" else data).append(path)
    doubtful = []
    endings = {path.rpartition(".")[2] for path in data} if underscored else set()
    for path in underscored:
        name = path.rpartition("/")[2]
        is_alike = "." in name and name.rpartition(".")[2] in endings
        if is_marker(name):
            others.append(path)
        elif _SHARD_NAME.search(name) or (is_alike and not _DESCRIPTION.match(name)):
            data.append(path)
        else:
            doubtful.append(path)
    described = set(map(str, data + doubtful)) if specs else set()
    for path in specs:  # By itself, train.spec may well hold spectrograms.
        stem = path[: -len(SPEC_SUFFIX)]
        is_spec = stem in described or stem.endswith((".tfrecord", ".tfrecords"))
        (others if is_spec else data).append(path)
    return data, doubtful, others
