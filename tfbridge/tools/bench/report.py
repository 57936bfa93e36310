"""How fast some records load on this machine, what limits that, and which setting to use."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections.abc import Sequence
from typing import Any

from tfbridge.backends.selection import resolve_backend
from tfbridge.datasets.base import pipeline_of
from tfbridge.datasets.shards import TFRecordShards
from tfbridge.distributed.topology import own_cores
from tfbridge.errors import ArgumentError, InputError, require_choice, require_int
from tfbridge.records.format.sniffing import find_shards
from tfbridge.storage.discovery import Path, Paths, listed
from tfbridge.storage.location import any_remote
from tfbridge.tools.bench import timing
from tfbridge.tools.bench.advice import Situation, advice_for, sampled_jpegs
from tfbridge.tools.bench.charts import Panel, checked_chart_path, write_chart
from tfbridge.tools.bench.stages import seconds_a_record
from tfbridge.tools.bench.sweep import Progress, Setting, best, label, settings_to_try, sweep
from tfbridge.tools.bench.workload import workload_for, write_photographs
from tfbridge.tools.common import Report, picture_path
from tfbridge.tools.inspect.inspection import inspect_records
from tfbridge.tools.named_transform import named_transform

_SAMPLE = 200
_SHUFFLES: dict[str, bool | str] = {"global": True, "stream": "stream", "none": False}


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

    Returns:
        A dict. MB are those of the stored records, uncompressed.

        `generated`: whether the records were drawn for this run.
        `files`, `records`: how many there are of each.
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
    require_choice("shuffle", shuffle, (None, *_SHUFFLES))
    if not (isinstance(seconds, (int, float)) and 0 < seconds < math.inf):
        raise ArgumentError(f"seconds must be a positive number, not {seconds!r}")
    if chart is not None:
        picture_path(checked_chart_path(chart), [] if paths is None else listed(paths), overwrite)
    own_transform = None if transform is None else named_transform(transform)
    rounds, cores = require_int("rounds", rounds, 1), own_cores()
    settings = settings_to_try(
        cores,
        list(dict.fromkeys(map(resolve_backend, backends or ("auto", "python")))),
        [require_int("workers", count, 0) for count in workers],
        [require_int("threads", count, 1) for count in threads],
    )
    with contextlib.ExitStack() as held:
        bar = held.enter_context(contextlib.closing(Progress(2 + rounds * len(settings))))
        bar.begin("Looking at the records")
        if paths is None:
            index_dir = held.enter_context(tempfile.TemporaryDirectory(prefix="tfbridge-bench-"))
        files = find_shards(write_photographs(str(index_dir)) if paths is None else paths)
        found = inspect_records(files, sample=_SAMPLE, index_dir=index_dir)
        workload = workload_for(found, recipe, not evaluation, image_key, seq_length, own_transform)
        is_slow = any_remote(files) or any(file["compression"] for file in found["files"])
        shuffle = shuffle or ("none" if evaluation else "stream" if is_slow else "global")
        options = {**workload.options, "shuffle": _SHUFFLES[shuffle], "index_dir": index_dir}
        options["batch_size"] = options["batch_size"] if batch_size is None else batch_size

        def dataset_for(setting: Setting) -> TFRecordShards:
            own: Any = {"backend": setting.backend, "num_threads": setting.num_threads}
            return TFRecordShards(files, rank=0, world_size=1, **options, **own)

        jpegs = sampled_jpegs(files, workload.image_key)
        bar.begin("Timing the stages")
        backend: Any = timing.TimedBackend(settings[0].backend, timing.Clock())
        alone = pipeline_of(dataset_for(Setting(backend, 0, 1)))
        stages = seconds_a_record(alone, backend.clock, 2 * seconds)
        outcomes = sweep(settings, dataset_for, seconds, rounds, bar)

    chosen, record_bytes = best(outcomes), alone.source.info.num_bytes / alone.order.size
    if error := outcomes[chosen].error:
        raise InputError(f"no setting worked: {error} Try --workers 0.")

    def speeds(rate: float) -> Report:
        return {"records_per_second": rate, "mb_per_second": rate * record_bytes / 1e6}

    bottleneck = max(stages, key=stages.__getitem__)
    has_recipe = "transform" in options
    situation = Situation(backend.name, shuffle, has_recipe, bool(alone.sample_stages), jpegs)
    imports = own_transform.imports if own_transform else ""
    report: Report = {
        "generated": paths is None,
        "files": len(files),
        "records": found["records"],
        "record_bytes": round(record_bytes),
        "workload": workload.description,
        "batch_size": options["batch_size"],
        "shuffle": shuffle,
        "cores": cores,
        "backend": backend.name,
        "stages": [
            {"stage": stage, "share": own / sum(stages.values()), **speeds(1 / own)}
            for stage, own in stages.items()
        ],
        "bottleneck": bottleneck,
        "advice": advice_for(bottleneck, situation),
        "sweep": [
            {**setting._asdict(), **speeds(own.rate), "trials": own.rates, "error": own.error}
            for setting, own in outcomes.items()
        ],
        "best": {**chosen._asdict(), **speeds(outcomes[chosen].rate)},
        "code": _code(paths, imports, workload.argument, options, chosen),
        "chart": None if chart is None else os.fspath(chart),
    }
    if chart is not None:
        spent = {stage: 1e6 * own for stage, own in stages.items()}
        rates = {label(setting): own.rate for setting, own in outcomes.items()}
        by_stage = Panel("Microseconds a record, on one thread", spent, [bottleneck])
        by_setting = Panel(f"Records a second, on {cores} core(s)", rates, [label(chosen)])
        write_chart([by_stage, by_setting], chart)
    return report


def _code(
    paths: Paths | None, imports: str, argument: str, options: dict[str, Any], best: Setting
) -> list[str]:
    """The lines of a program that loads a workload with the best setting."""
    given = "..." if paths is None else repr(list(map(str, listed(paths))))
    arguments = [given, argument, *(f"{own}={options[own]!r}" for own in ("batch_size", "shuffle"))]
    arguments.append(f"num_threads={best.num_threads}")
    if paths is not None and options["index_dir"] is not None:
        arguments.append(f"index_dir={os.fspath(options['index_dir'])!r}")
    if best.backend != resolve_backend("auto"):
        arguments.append(f"backend={best.backend!r}")
    return [
        "import tfbridge",
        "from torch.utils.data import DataLoader",
        *[imports] * bool(imports),
        "dataset = tfbridge.TFRecordShards(",
        *(f"    {own}," for own in arguments),
        ")",
        f"loader = DataLoader(dataset, batch_size=None, num_workers={best.num_workers})",
    ]
