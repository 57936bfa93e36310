"""Running the rebalance on Apache Beam.

The job writes its shards to a staging directory. This process then gives them their names.
"""

from __future__ import annotations

import contextlib
import datetime
import logging
import os
import re
import tempfile
import uuid
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tfbridge.errors import ArgumentError, InputError, MissingDataError, TFBridgeError
from tfbridge.records.format.sniffing import find_shards
from tfbridge.storage.discovery import find_sources, locate
from tfbridge.storage.naming import sidecars
from tfbridge.storage.naming.listing import Listing
from tfbridge.storage.staging import OutputSet, ShardNames
from tfbridge.tools.common import Report
from tfbridge.tools.inputs.csv_layout import open_table
from tfbridge.tools.inputs.csv_rows import CsvOptions

try:
    import apache_beam as beam
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.pipeline_options import PipelineOptions
except ImportError:
    raise ArgumentError("--runner needs Apache Beam: pip install 'apache-beam[gcp]'") from None

from tfbridge.tools.rebalance.beam_steps import TOTALS_FILE, RebalanceSteps, open_stored

# Beam rebuilds a step's error with this and the step's name added, and keeps the original message
# nowhere else. From another process, it relays only the text of the traceback.
_STEP_NOTE = " [while running"
_OUR_ERROR_IN_TRACEBACK = re.compile(
    r"tfbridge\.errors\.\w+: (?P<message>.*?)(?: \[while running .*)?$", re.MULTILINE
)


def pipeline_options(
    runner: str, output: str, project: str | None, region: str | None
) -> list[str]:
    """Return Beam's command-line options for "DirectRunner" or "DataflowRunner"."""
    if runner == "DirectRunner":
        # The runner of that name tries to download Prism first. This is the one it falls back on.
        return ["--runner=FnApiRunner"]
    if not (project and region and output.startswith("gs://")):
        raise ArgumentError("DataflowRunner needs --project, --region and a gs:// output")
    return [
        "--runner=DataflowRunner",
        f"--project={project}",
        f"--region={region}",
        f"--temp_location={output}/tmp",
        f"--staging_location={output}/tmp/staging",
        f"--job_name=shard-rebalancer-{datetime.datetime.now():%y%m%d-%H%M%S}",
    ]


def rebalance(
    inputs: Sequence[str],
    names: ShardNames,
    num_shards: int,
    compression: str | None,
    csv_options: CsvOptions | None,
    options: list[str],
    overwrite: bool,
) -> Report:
    """Rewrite the inputs into `num_shards` equal shards on Beam, and return the report.

    `csv_options` is None for TFRecords. `options` are Beam's pipeline options.
    """
    inputs = list(map(str, inputs))  # Beam has its own file systems.
    is_on_dataflow = "--runner=DataflowRunner" in options
    if is_on_dataflow and not all(locate(name).is_remote for name in inputs):
        raise ArgumentError("Dataflow cannot read local files. Copy the input to gs:// first.")
    paths = []
    for name in inputs:
        paths += _expand_input(name, is_csv=csv_options is not None)

    writes_to_bucket = locate(names.directory).is_remote
    output: OutputSet
    if writes_to_bucket:
        output = _BucketSet(names, overwrite, inputs)
    else:
        output = names.output_set(overwrite, inputs)
    output.check(names.of(num_shards))
    table = None
    if csv_options is not None:
        table = open_table(paths, csv_options, False, open_stored)

    with output, tempfile.TemporaryDirectory(prefix="tfbridge-") as scratch:
        if is_on_dataflow:
            options = [*options, f"--extra_package={worker_wheel(scratch)}"]
        with _shorten_errors():
            pipeline = beam.Pipeline(options=PipelineOptions(options))
            RebalanceSteps(output.staged(""), num_shards, compression, table).add_to(
                pipeline, paths
            )
            _wait_for(pipeline.run())
        with open_stored(output.staged(TOTALS_FILE)) as file:
            total, repeated_headers = map(int, file.read().split())
        if total == 0:
            raise InputError(f"{', '.join(inputs)} holds no records")
        holds_records = table is None and not writes_to_bucket
        files = output.publish(names.of(num_shards), holds_records=holds_records)

    report = {"files": [str(path) for path in files], "records": total}
    if table is not None:
        report["repeated_headers"] = repeated_headers
    return report


def worker_wheel(directory: str) -> str:
    """Write a wheel of this copy of tfbridge for Dataflow's workers, and return its path.

    The wheel does not depend on torch.
    """
    package = Path(__file__).parents[2]
    dist_info = "tfbridge-0.dist-info"
    path = os.path.join(directory, "tfbridge-0-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for module in package.rglob("*.py"):
            wheel.write(module, module.relative_to(package.parent))
        wheel.writestr(
            f"{dist_info}/METADATA",
            "Metadata-Version: 2.1\nName: tfbridge\nVersion: 0\n"
            "Requires-Dist: google-crc32c\nRequires-Dist: xopen>=2.0.2\n"
            'Requires-Dist: backports.zstd; python_version < "3.14"\n',
        )
        wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{dist_info}/RECORD", "")
    return path


def _wait_for(job: Any) -> None:
    """Wait for a job to end, and cancel it on Ctrl-C.

    Left running, it would be billed, and nobody would give its output the final names.
    """
    try:
        job.wait_until_finish()
    except KeyboardInterrupt:
        if hasattr(job, "job_id"):  # A local job ends with this process.
            try:
                job.cancel()
            except Exception as error:
                warnings.warn(
                    f"the job {job.job_id()} is still running, as cancelling it failed ({error}). "
                    "Cancel it in Dataflow's console.",
                    stacklevel=1,
                )
        raise


@contextlib.contextmanager
def _shorten_errors() -> Iterator[None]:
    """Raise a failure of the Beam job in this block as a `TFBridgeError` with a short message.

    A runner also logs a step's error, which is silenced here for tfbridge's own.
    """
    step_log = logging.getLogger("apache_beam.runners.common")

    def is_not_ours(record: logging.LogRecord) -> bool:
        if not record.exc_info:
            return True
        _, logged_error, _ = record.exc_info
        return not isinstance(logged_error, TFBridgeError)

    step_log.addFilter(is_not_ours)
    try:
        yield
    except TFBridgeError as error:
        message, _, _ = str(error).partition(_STEP_NOTE)
        raise type(error)(message) from None
    except Exception as error:
        raise TFBridgeError(_summarize_failure(error)) from error
    finally:
        step_log.removeFilter(is_not_ours)


def _summarize_failure(error: Exception) -> str:
    """Return the message of our own error in a relayed traceback, or else its last line."""
    text = str(error)
    if match := _OUR_ERROR_IN_TRACEBACK.search(text):
        return match["message"]
    lines = text.strip().splitlines() or [repr(error)]
    return f"the Beam job failed: {lines[-1]}"


def _expand_input(name: str, is_csv: bool) -> list[str]:
    """Return the files that an input names. Beam lists remote ones."""
    if not locate(name).is_remote:
        if is_csv:
            return [str(path) for path in find_sources(name)]
        return [str(path) for path in find_shards(name, listing=Listing(for_joining=True))]
    paths = _match(name)
    if paths != [name]:  # A file that is named outright is read, whatever it is called.
        data_files, doubtful_files, _ = sidecars.classify_files(paths, not is_csv)
        paths = sorted(data_files + doubtful_files)
    if not paths:
        raise MissingDataError(f"{name} matches no file. For a directory, end it with /*.")
    return paths


def _match(pattern: str) -> list[str]:
    """Return the sorted paths that a glob matches on Beam's file systems."""
    try:
        return sorted(file.path for file in FileSystems.match([pattern])[0].metadata_list)
    except (ValueError, OSError) as error:
        raise ArgumentError(f"Beam cannot list {pattern}: {error}") from None


class _BucketSet(OutputSet):
    """An `OutputSet` on Beam's own file systems, which is staged where its workers can write."""

    def __init__(self, names: ShardNames, overwrite: bool, inputs: Sequence[str]) -> None:
        self._prefix = f"{names.directory}/{names.stem}"
        super().__init__(locate(names.directory), names.stem, names.members, overwrite, inputs)
        self._stage = f"{self._prefix}/tmp/shards-{uuid.uuid4().hex}/"

    def __enter__(self) -> OutputSet:
        self._held.callback(lambda: self._remove(_match(f"{self._stage}*")))
        return self

    def _existing(self) -> Sequence[str]:
        return _match(f"{self._prefix}-*")

    def _remove(self, paths: Sequence[str]) -> None:
        # The first shard goes by itself, so that what is left never looks like a whole set.
        for group in (paths[:1], paths[1:]):
            if group:
                FileSystems.delete([str(path) for path in group])

    def _place(self, moves: Sequence[tuple[str, str]]) -> None:
        if moves:
            sources = [staged for staged, _ in moves]
            destinations = [str(path) for _, path in moves]
            FileSystems.rename(sources, destinations)
