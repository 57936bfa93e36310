"""Running a command. It exits with 0, with 1 for bad data, or with 2 for bad arguments."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tfbridge
from tfbridge.cli import reports
from tfbridge.cli.arguments import CORPUS, WINDOWS, build_parser
from tfbridge.errors import ArgumentError, TFBridgeError
from tfbridge.storage.discovery import locate

_COMMANDS = {
    "verify": ("verify_records", reports.verified),
    "index": ("build_indexes", reports.indexed),
    "windows": ("write_windows", reports.windowed),
    "convert": ("write_records", reports.converted),
    "images": ("write_images", reports.written),
    "optimize": ("optimize_images", reports.optimized),
    "split": ("split_records", reports.written),
    "rebalance": ("rebalance", reports.written),
    "bench": ("bench_records", reports.benched),
    "compile": ("compile_kernels", reports.compiled),
}
# Not argparse's own check, which would not count a flag's other spelling.
_REQUIRED = "data_dir", "input_path", "output_path"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of `sys.argv`, and return its exit status.

    Ctrl-C and a closed pipe give 128 plus the signal's number. SIGTERM raises `SystemExit` with
    such a status.
    """
    # A scheduler's SIGTERM then cleans up as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    limits = tfbridge.set_limits()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
            return _run(vars(build_parser().parse_args(arguments)))
    except BrokenPipeError:  # As under `| head`. Python would try to flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (TFBridgeError, OSError) as error:
        _complain("error", error)
        return 2 if isinstance(error, ArgumentError) else 1
    except KeyboardInterrupt:
        _complain("error", "interrupted")
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, before)
        tfbridge.set_limits(**limits)


def _run(options: dict[str, Any]) -> int:
    """Call the command's tool and print its report. Return 1 if that lists damage, or else 0."""
    command, as_json = options.pop("command"), options.pop("json")
    for setting in options.pop("limit") or ():
        name, _, value = setting.partition("=")
        tfbridge.set_limits(**{name.replace("-", "_"): int(value) if value.isdecimal() else value})
    for name in _REQUIRED:
        if name in options and options[name] is None:
            flag = name.replace("_", "-")
            raise ArgumentError(f"--{flag} is required. See `tfbridge {command} --help`.")
    if command == "inspect":
        report, lines = _inspect(**options)
    else:
        function, describe = _COMMANDS[command]
        given = {name: value for name, value in options.items() if value not in (None, [])}
        given = _with_positions(**given) if command == "windows" else given
        if "types" in given:
            given["types"] = dict(own.rpartition("=")[::2] for own in given["types"])
        with contextlib.nullcontext() if as_json else _steps_shown():
            report = getattr(tfbridge, function)(**given)
        lines = describe(report)
    for line in [json.dumps(report, default=repr)] if as_json else lines:
        print(_printable(line, sys.stdout), flush=True)
    return int(bool(report.get("damage") or report.get("unchecked")))


@contextlib.contextmanager
def _steps_shown() -> Iterator[None]:
    """Print the steps that `bench` logs where there is no terminal for a progress bar."""
    log, handler = logging.getLogger("tfbridge.bench"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _with_positions(
    output_dir: str, inputs: Sequence[str] = (), positions: Sequence[str] = (), **others: Any
) -> dict[str, Any]:
    """Return the arguments of `windows`, with the paths that were given by position in place."""
    if output_dir is WINDOWS and positions and len(inputs) + len(positions) > 1:
        *positions, output_dir = positions
        if output_dir == "-" or os.path.isfile(output_dir) or locate(output_dir).is_pattern:
            raise ArgumentError(
                f"the last path is the output directory, and {output_dir} is not one. Add one."
            )
    return {"inputs": [*inputs, *positions] or CORPUS, "output_dir": output_dir, **others}


def _inspect(
    paths: list[str],
    sample: int,
    sample_bytes: int,
    records: int | None,
    contact_sheet: str | None,
    index_dir: str | None,
    count: int,
    **sheet: Any,
) -> tuple[dict[str, Any], Iterable[str]]:
    """Return the report of `inspect`, with any contact sheet's, and the lines to print."""
    if contact_sheet is None and any(sheet[name] for name in sheet.keys() - {"overwrite"}):
        flags = "--transform, --caption-key, --recipe, --train and --image-key"
        raise ArgumentError(f"{flags} need --contact-sheet")
    report = tfbridge.inspect_records(
        paths, sample=sample, records=records or 0, index_dir=index_dir, sample_bytes=sample_bytes
    )
    if contact_sheet is not None:
        report["contact_sheet"] = tfbridge.write_contact_sheet(
            paths, contact_sheet, count, index_dir=index_dir, **sheet
        )
    return report, map(json.dumps, report["examples"]) if records else reports.inspected(report)


def _complain(kind: str, message: object) -> None:
    print(_printable(f"tfbridge: {kind}: {message}", sys.stderr), file=sys.stderr)


def _printable(line: str, stream: Any) -> str:
    """Return a line with what is unprintable, or not in the stream's encoding, escaped."""
    if line.isascii() and line.isprintable():
        return line
    encoding = stream.encoding or "utf-8"
    return reports.escaped(line).encode(encoding, "backslashreplace").decode(encoding)
