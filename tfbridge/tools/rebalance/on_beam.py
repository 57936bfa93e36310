"""Starting the rebalance on Apache Beam, and naming what it wrote."""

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
from tfbridge.storage.discovery import find_sources
from tfbridge.storage.naming import sidecars
from tfbridge.storage.naming.listing import Listing
from tfbridge.storage.staging import ShardNames
from tfbridge.tools.common import Report
from tfbridge.tools.inputs.csv_layout import open_table
from tfbridge.tools.inputs.csv_rows import CsvOptions

try:
    import apache_beam as beam
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.pipeline_options import PipelineOptions
except ImportError:
    raise ArgumentError("--runner needs Apache Beam: pip install 'apache-beam[gcp]'") from None

from tfbridge.storage.discovery import locate
from tfbridge.storage.staging import OutputSet
from tfbridge.tools.rebalance.beam_steps import Steps, open_any

_OUR_ERROR = re.compile(r"tfbridge\.errors\.\w+: (.*?)(?: \[while running .*)?$", re.MULTILINE)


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
    parts: int,
    compression: str | None,
    csv_options: CsvOptions | None,
    options: list[str],
    overwrite: bool,
) -> Report:
    """Rewrite the inputs into `parts` equal shards on Beam, and return the report.

    `csv_options` is None for TFRecords. `options` are Beam's pipeline options.
    """
    inputs = list(map(str, inputs))  # Beam has its own file systems.
    is_remote = "--runner=DataflowRunner" in options
    if is_remote and not all(locate(name).is_remote for name in inputs):
        raise ArgumentError("Dataflow cannot read local files. Copy the input to gs:// first.")
    paths = [path for name in inputs for path in _expanded(name, csv_options is not None)]
    is_url = locate(names.directory).is_remote
    output = _BucketSet(names, overwrite, inputs) if is_url else names.output_set(overwrite, inputs)
    output.check(names.of(parts))
    table = open_table(paths, csv_options, False, open_any) if csv_options else None
    with output, tempfile.TemporaryDirectory(prefix="tfbridge-") as scratch:
        if is_remote:
            options = [*options, f"--extra_package={worker_wheel(scratch)}"]
        with _errors_unwrapped():
            pipeline = beam.Pipeline(options=PipelineOptions(options))
            Steps(output.staged(""), parts, compression, table).add_to(pipeline, paths)
            _wait_for(pipeline.run())
        with open_any(output.staged("count")) as file:
            total, repeats = map(int, file.read().split())
        if total == 0:
            raise InputError(f"{', '.join(inputs)} holds no records")
        files = output.publish(names.of(parts), holds_records=table is None and not is_url)
        report = {"files": list(map(str, files)), "records": total}
        return {**report, "repeated_headers": repeats} if table else report


def worker_wheel(directory: str) -> str:
    """Write a wheel of this copy of tfbridge for Dataflow's workers, and return its path.

    The wheel does not depend on torch.
    """
    package, info = Path(__file__).parents[2], "tfbridge-0.dist-info"
    path = os.path.join(directory, "tfbridge-0-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for module in package.rglob("*.py"):
            wheel.write(module, module.relative_to(package.parent))
        wheel.writestr(
            f"{info}/METADATA",
            "Metadata-Version: 2.1\nName: tfbridge\nVersion: 0\n"
            "Requires-Dist: google-crc32c\nRequires-Dist: xopen>=2.0.2\n"
            'Requires-Dist: backports.zstd; python_version < "3.14"\n',
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def _wait_for(job: Any) -> None:
    """Wait for a job's end. Ctrl-C cancels it: nobody would name its output, and it is billed."""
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
def _errors_unwrapped() -> Iterator[None]:
    """Raise a failure of the Beam job in this block as a `TFBridgeError` with a short message.

    A runner logs a step's error, which is silenced here for tfbridge's own. From another process
    it relays only the traceback, so the message is taken from that.
    """
    step_log = logging.getLogger("apache_beam.runners.common")

    def is_not_ours(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], TFBridgeError))

    step_log.addFilter(is_not_ours)
    try:
        yield
    except TFBridgeError as error:
        raise type(error)(str(error).partition(" [while running")[0]) from None
    except Exception as error:
        ours = _OUR_ERROR.search(str(error))
        last_line = (str(error).strip().splitlines() or [repr(error)])[-1]
        raise TFBridgeError(ours[1] if ours else f"the Beam job failed: {last_line}") from error
    finally:
        step_log.removeFilter(is_not_ours)


def _expanded(name: str, is_csv: bool) -> list[str]:
    """Return the files that an input names. Beam lists remote ones."""
    if not locate(name).is_remote:
        listing = Listing(for_joining=True)
        return list(map(str, find_sources(name) if is_csv else find_shards(name, listing=listing)))
    paths = _match(name)
    if paths != [name]:  # A file that is named outright is read, whatever it is called.
        data, doubtful, _ = sidecars.sift(paths, not is_csv)
        paths = sorted(data + doubtful)
    if not paths:
        raise MissingDataError(f"{name} matches no file. For a directory, end it with /*.")
    return paths


def _match(pattern: str) -> list[str]:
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

    def _remove(self, paths: Sequence[Any]) -> None:
        for some in filter(None, (paths[:1], paths[1:])):  # So that no part looks like a set.
            FileSystems.delete(list(map(str, some)))

    def _place(self, moves: Sequence[tuple[str, Any]]) -> None:
        if moves:
            FileSystems.rename([staged for staged, _ in moves], [str(path) for _, path in moves])
