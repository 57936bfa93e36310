"""Measuring how fast some records load, what limits that, and which setting to use.

A stage is one step of loading, such as reading or decoding. A setting is a backend with a number of
`DataLoader` workers and of threads.
"""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from tfbridge.backends.selection import resolve_backend
from tfbridge.datasets.base import pipeline_of
from tfbridge.distributed.topology import cores_of_rank
from tfbridge.errors import ArgumentError, InputError, require_choice, require_int
from tfbridge.pipeline.timing import runs_user_code
from tfbridge.records.format.sniffing import find_shards
from tfbridge.storage.discovery import Path, Paths, locate_all
from tfbridge.tools.bench.advice import Situation, advice_for
from tfbridge.tools.bench.charts import Panel, check_chart_path, write_chart
from tfbridge.tools.bench.stages import time_stages
from tfbridge.tools.bench.subjects import (
    SHUFFLE_ARGUMENTS,
    backend_of,
    dataset_in,
    default_shuffle,
    subject_of_dataset,
    subject_of_records,
)
from tfbridge.tools.bench.sweep import (
    Outcome,
    Progress,
    Setting,
    choose_setting,
    run_sweep,
    settings_to_try,
)
from tfbridge.tools.bench.workload import choose_workload, write_synthetic_shard
from tfbridge.tools.common import Report, check_figure_path
from tfbridge.tools.inspect.inspection import inspect_records
from tfbridge.tools.named_objects import resolve_named
from tfbridge.tools.named_transform import resolve_transform

_RECORDS_INSPECTED = 200
_STEPS_BEFORE_SWEEP = 2


def bench_records(
    paths: Paths | None = None,
    *,
    recipe: str | None = None,
    evaluation: bool = False,
    image_key: str | None = None,
    seq_length: int | None = None,
    batch_size: int | None = None,
    shuffle: str | None = None,
    threads: Sequence[int] = (),
    workers: Sequence[int] = (),
    backends: Sequence[str] = (),
    seconds: float = 1.0,
    rounds: int = 3,
    chart: Path | None = None,
    index_dir: Path | None = None,
    overwrite: bool = False,
    transform: Any = None,
    dataset: Any = None,
) -> Report:
    """Time each stage of loading on one thread, and then a `DataLoader` under several settings.

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those.
            With None, it draws JPEGs of its own.
        recipe: "resnet", "imagenet" or "darknet"; "none" decodes no images. By default "resnet"
            where each sampled record holds one image in the same feature.
        evaluation: use the recipe without augmentation, and by default do not shuffle.
        image_key: the feature that holds the images; by default it is detected.
        seq_length: apply `Tokens` of this length. It excludes `recipe` and `image_key`.
        batch_size: by default 64 images, or up to 1,024 other records.
        shuffle: "global", "stream" or "none". By default "none" with `evaluation`, or else
            "stream" for remote or compressed files and "global" for others.
        threads: the numbers of threads to try in each process; by default chosen from the cores.
        workers: the numbers of `DataLoader` workers to try; by default chosen from the cores.
        backends: the backends to try; by default "auto" and "python". The first one's stages are
            timed.
        seconds: the least length of a trial. The stages are timed for twice as long.
        rounds: the number of trials that each setting gets.
        chart: an SVG or PNG file to draw the results in. It needs matplotlib.
        index_dir: where indexes are kept; by default the user's cache. Unused without `paths`.
        overwrite: replace an existing `chart`.
        transform: time `Images` of this, in place of a `recipe`. As a str it is "module:name".
        dataset: time this dataset or loader as it is, in place of `paths` and what describes them.
            As a str it is "module:name", which may name a function that returns one.

    Returns:
        A dict. MB are those of the stored records, uncompressed.

        `generated`: whether the records were drawn for this run.
        `files`, `records`: how many there are of each. `files` is None for a `dataset`.
        `record_bytes`: the mean size of a record, with its framing.
        `workload`: what was done with the records, in words.
        `batch_size`, `shuffle`: the values that were used.
        `cores`: the number of cores that this process may use.
        `backend`: the backend whose stages were timed.
        `stages`: for each stage that the workload has, its name as `stage`, its `share` of the
            time from 0 to 1, and its `records_per_second` and `mb_per_second`.
        `bottleneck`: the name of the slowest stage.
        `advice`: how to make that stage faster.
        `sweep`: for each setting, its `backend`, `num_workers` and `num_threads`; its median
            `records_per_second` and `mb_per_second`; `trials`, the records a second in each
            trial; and `error`, which is None unless it failed. Then its speeds are 0 and it has
            no trials.
        `best`: the `backend`, `num_workers`, `num_threads`, `records_per_second` and
            `mb_per_second` of the setting to use. More workers are chosen only if they gain 10%.
        `code`: the lines of a program that loads as `best` did. Without `paths`, it has "...".
        `chart`: the chart's path, or None.
    """
    require_choice("recipe", recipe, (None, "resnet", "imagenet", "darknet", "none"))
    require_choice("shuffle", shuffle, (None, *SHUFFLE_ARGUMENTS))
    if not (isinstance(seconds, (int, float)) and 0 < seconds < math.inf):
        raise ArgumentError(f"seconds must be a positive number, not {seconds!r}")
    if chart is not None:
        chart_path = check_chart_path(chart)
        inputs = [] if paths is None else locate_all(paths)
        check_figure_path(chart_path, inputs, overwrite)
    user_dataset = None
    if dataset is not None:
        _refuse_beside_dataset(
            paths=paths,
            recipe=recipe,
            transform=transform,
            evaluation=evaluation or None,
            image_key=image_key,
            seq_length=seq_length,
            shuffle=shuffle,
            backends=backends or None,
            index_dir=index_dir,
        )
        user_dataset = resolve_named(dataset, "dataset", example="train:make_dataset")
        backends = [backend_of(dataset_in(user_dataset))]
    user_transform = None if transform is None else resolve_transform(transform)
    rounds = require_int("rounds", rounds, 1)
    cores = cores_of_rank()
    settings = settings_to_try(
        cores,
        backends=list(dict.fromkeys(map(resolve_backend, backends or ("auto", "python")))),
        workers=[require_int("workers", count, 0) for count in workers],
        threads=[require_int("threads", count, 1) for count in threads],
    )

    with contextlib.ExitStack() as stack:
        steps = Progress(_STEPS_BEFORE_SWEEP + rounds * len(settings))
        stack.callback(steps.close)
        steps.begin("Looking at the records")
        is_generated = paths is None and user_dataset is None
        num_files = None
        if user_dataset:
            subject = subject_of_dataset(user_dataset, batch_size)
        else:
            if paths is None:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfbridge-bench-"))
                index_dir = scratch
                files = find_shards(write_synthetic_shard(scratch))
            else:
                files = find_shards(paths)
            num_files = len(files)
            inspection = inspect_records(files, sample=_RECORDS_INSPECTED, index_dir=index_dir)
            workload = choose_workload(
                inspection, recipe, not evaluation, image_key, seq_length, user_transform
            )
            if batch_size is not None:
                workload = workload._replace(batch_size=batch_size)
            shuffle = shuffle or default_shuffle(files, inspection, evaluation)
            subject = subject_of_records(paths, files, workload, shuffle, index_dir)

        steps.begin("Timing the stages")
        backend = settings[0].backend
        pipeline = pipeline_of(subject.make_dataset(backend, 1))
        stage_seconds = time_stages(pipeline, 2 * seconds)
        outcomes = run_sweep(settings, subject.make_dataset, seconds, rounds, steps)

    chosen = choose_setting(outcomes)
    if error := outcomes[chosen].error:
        raise InputError(f"no setting worked: {error} Try --workers 0.")
    info = pipeline.source.info
    record_bytes = info.num_bytes / (sum(info.mix_counts) or int(info.shard_bounds[-1]))
    bottleneck = max(stage_seconds, key=lambda stage: stage_seconds[stage])
    shuffle = {value: name for name, value in SHUFFLE_ARGUMENTS.items()}[pipeline.order.shuffle]
    situation = Situation(
        backend,
        shuffle,
        has_recipe=bool(pipeline.decoder.output.arrays),
        runs_user_code=runs_user_code(pipeline),
        jpegs=subject.jpegs,
    )
    report: Report = {
        "generated": is_generated,
        "files": num_files,
        "records": pipeline.order.size,
        "record_bytes": round(record_bytes),
        "workload": subject.description,
        "batch_size": pipeline.batching.size,
        "shuffle": shuffle,
        "cores": cores,
        "backend": backend,
        "stages": _report_stages(stage_seconds, record_bytes),
        "bottleneck": bottleneck,
        "advice": advice_for(bottleneck, situation),
        "sweep": _report_sweep(outcomes, record_bytes),
        "best": {**chosen._asdict(), **_speeds(outcomes[chosen].rate, record_bytes)},
        "code": subject.program(chosen),
        "chart": None if chart is None else os.fspath(chart),
    }
    if chart is not None:
        panels = [_stages_panel(stage_seconds, bottleneck), _sweep_panel(outcomes, chosen, cores)]
        write_chart(panels, chart)
    return report


def _refuse_beside_dataset(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            given = "paths" if name == "paths" else "--" + name.replace("_", "-")
            raise ArgumentError(f"--dataset is timed as it is, so leave out {given}.")


def _speeds(records_per_second: float, record_bytes: float) -> Report:
    mb_per_second = records_per_second * record_bytes / 1e6
    return {"records_per_second": records_per_second, "mb_per_second": mb_per_second}


def _report_stages(stage_seconds: Mapping[str, float], record_bytes: float) -> list[Report]:
    total = sum(stage_seconds.values())
    return [
        {"stage": stage, "share": seconds / total, **_speeds(1 / seconds, record_bytes)}
        for stage, seconds in stage_seconds.items()
    ]


def _report_sweep(outcomes: Mapping[Setting, Outcome], record_bytes: float) -> list[Report]:
    return [
        {
            **setting._asdict(),
            **_speeds(outcome.rate, record_bytes),
            "trials": outcome.rates,
            "error": outcome.error,
        }
        for setting, outcome in outcomes.items()
    ]


def _stages_panel(stage_seconds: Mapping[str, float], bottleneck: str) -> Panel:
    microseconds = {stage: 1e6 * seconds for stage, seconds in stage_seconds.items()}
    return Panel("Microseconds a record, on one thread", microseconds, [bottleneck])


def _sweep_panel(outcomes: Mapping[Setting, Outcome], chosen: Setting, cores: int) -> Panel:
    rates = {setting.label: outcome.rate for setting, outcome in outcomes.items()}
    return Panel(f"Records a second, on {cores} core(s)", rates, [chosen.label])
