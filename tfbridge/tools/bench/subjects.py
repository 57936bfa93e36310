"""What `tfbridge bench` times: a dataset that it makes of some records, or the user's own."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tfbridge.backends.selection import resolve_backend
from tfbridge.datasets.base import PlannedDataset, pipeline_of, with_pipeline
from tfbridge.datasets.shards import TFRecordShards
from tfbridge.errors import ArgumentError, InputError
from tfbridge.images.codecs.jpeg_header import Jpeg
from tfbridge.storage.discovery import Path, Paths, locate_all
from tfbridge.storage.location import Location, any_remote
from tfbridge.tools.bench.advice import sample_jpegs
from tfbridge.tools.bench.sweep import Setting
from tfbridge.tools.bench.workload import Workload
from tfbridge.tools.common import Report
from tfbridge.tools.named_objects import NamedObject

# The dataset's `shuffle` argument, by the name that this tool gives it.
SHUFFLE_ARGUMENTS: dict[str, bool | str] = {"global": True, "stream": "stream", "none": False}
_DEFAULT_BATCH_SIZE = 64


class Subject(NamedTuple):
    """What is timed.

    Attributes:
        description: what is done with the records, in words.
        make_dataset: takes a backend and a number of threads.
        program: gives the lines of a program that loads with a setting.
        jpegs: a sample of the JPEGs that are decoded, where that is known.
    """

    description: str
    make_dataset: Callable[[str, int], PlannedDataset]
    program: Callable[[Setting], list[str]]
    jpegs: Sequence[Jpeg] = ()


def subject_of_records(
    paths: Paths | None,
    files: Sequence[Location],
    workload: Workload,
    shuffle: str,
    index_dir: Path | None,
) -> Subject:
    """Return the subject that applies a workload to the `files`, which the user gave as `paths`."""
    return Subject(
        workload.description,
        functools.partial(_make_dataset, files, workload, shuffle, index_dir),
        functools.partial(_program_lines, paths, workload, shuffle, index_dir),
        sample_jpegs(files, workload.image_key),
    )


def subject_of_dataset(named: NamedObject, batch_size: int | None) -> Subject:
    """Return the subject for the user's own dataset. What a device would do is left out."""
    dataset = dataset_in(named)
    pipeline = pipeline_of(dataset)
    batch_size = batch_size if batch_size is not None else pipeline.batching.size
    batching = replace(
        pipeline.batching, size=_DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    )
    stages = (*pipeline.sample_stages, *pipeline.host_stages)

    def make_dataset(backend: str, num_threads: int) -> PlannedDataset:
        resources = replace(pipeline.resources, num_threads=num_threads)
        changed = replace(pipeline, stages=stages, batching=batching, resources=resources)
        return with_pipeline(dataset, changed)

    def program(setting: Setting) -> list[str]:
        expression = named.expression + ("" if dataset is named.value else ".dataset")
        return [
            "import tfbridge",
            *filter(None, [named.import_line]),
            f"# Create it with batch_size={batching.size} and num_threads={setting.num_threads}.",
            f"dataset = {expression}",
            f"loader = tfbridge.Loader(dataset, num_workers={setting.num_workers})",
        ]

    return Subject(named.name, make_dataset, program)


def dataset_in(named: NamedObject) -> PlannedDataset:
    """Return the user's dataset, which may be inside a `Loader` or a `DataLoader`."""
    dataset = getattr(named.value, "dataset", named.value)
    if not isinstance(dataset, PlannedDataset):
        raise ArgumentError(
            f"{named.name} has the type {type(dataset).__name__}. Name a TFRecordShards, "
            "TFDSDataset, Frames or Mix, a loader of one, or a function that returns one."
        )
    if not dataset.num_records:
        raise InputError(f"{named.name} holds no records")
    return dataset


def backend_of(dataset: PlannedDataset) -> str:
    """Return the name of a dataset's backend, or of the first one in a mixture."""
    part: Any = pipeline_of(dataset).decoder
    while not hasattr(part, "backend"):
        wrapped = getattr(part, "parser", None) or getattr(part, "decoder", None)
        part = wrapped or part.decoders[0]
    return str(part.backend.name)


def default_shuffle(files: Sequence[Location], inspection: Report, evaluation: bool) -> str:
    """Return the order that suits some files, given their report from `inspect_records`."""
    if evaluation:
        return "none"
    if any_remote(files) or any(file["compression"] for file in inspection["files"]):
        return "stream"
    return "global"


def _make_dataset(
    files: Sequence[Location],
    workload: Workload,
    shuffle: str,
    index_dir: Path | None,
    backend: str,
    num_threads: int,
) -> TFRecordShards:
    return TFRecordShards(
        files,
        batch_size=workload.batch_size,
        shuffle=SHUFFLE_ARGUMENTS[shuffle],
        rank=0,
        world_size=1,
        index_dir=index_dir,
        backend=backend,
        num_threads=num_threads,
        **workload.options,
    )


def _program_lines(
    paths: Paths | None, workload: Workload, shuffle: str, index_dir: Path | None, setting: Setting
) -> list[str]:
    """Return the lines of a program that loads a workload with this setting."""
    arguments = [
        "..." if paths is None else repr([str(path) for path in locate_all(paths)]),
        workload.options_source,
        f"batch_size={workload.batch_size!r}",
        f"shuffle={SHUFFLE_ARGUMENTS[shuffle]!r}",
        f"num_threads={setting.num_threads}",
    ]
    if paths is not None and index_dir is not None:
        arguments.append(f"index_dir={os.fspath(index_dir)!r}")
    if setting.backend != resolve_backend("auto"):
        arguments.append(f"backend={setting.backend!r}")

    imports = ["import tfbridge", "from torch.utils.data import DataLoader"]
    if workload.import_line:
        imports.append(workload.import_line)
    return [
        *imports,
        "dataset = tfbridge.TFRecordShards(",
        *(f"    {argument}," for argument in arguments),
        ")",
        f"loader = DataLoader(dataset, batch_size=None, num_workers={setting.num_workers})",
    ]
