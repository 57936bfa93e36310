"""Running a command: call its tool, print the report, and choose the exit status.

The status is 0 for success, 1 for bad data, and 2 for bad arguments.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TextIO

import tfbridge
from tfbridge.cli import reports
from tfbridge.cli.arguments import DEFAULT_CORPUS, DEFAULT_WINDOWS_DIR, build_parser
from tfbridge.cli.reports import Report
from tfbridge.errors import ArgumentError, TFBridgeError
from tfbridge.storage.discovery import locate

_SUCCESS = 0
_BAD_DATA = 1
_BAD_ARGUMENTS = 2
_KILLED_BY_SIGNAL = 128  # As in a shell, the signal's number is added.


class _Tool(NamedTuple):
    function_name: str  # In `tfbridge`, which imports it on first use.
    format_report: Callable[[Report], Iterable[str]]


# Every command but `inspect`, which may call two tools.
_TOOLS = {
    "verify": _Tool("verify_records", reports.format_verify),
    "index": _Tool("build_indexes", reports.format_index),
    "windows": _Tool("write_windows", reports.format_windows),
    "convert": _Tool("write_records", reports.format_convert),
    "images": _Tool("write_images", reports.format_written_shards),
    "optimize": _Tool("optimize_images", reports.format_optimize),
    "split": _Tool("split_records", reports.format_written_shards),
    "rebalance": _Tool("rebalance", reports.format_written_shards),
    "bench": _Tool("bench_records", reports.format_bench),
    "compile": _Tool("compile_kernels", reports.format_compile),
}
# These are checked here, because argparse's check would not count a flag's other spelling.
_REQUIRED_OPTIONS = ("data_dir", "input_path", "output_path")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of `sys.argv`, and return its exit status.

    Ctrl-C and a closed pipe give 128 plus the signal's number. SIGTERM raises `SystemExit` with
    such a status.
    """
    previous_handler = signal.signal(signal.SIGTERM, _exit_on_signal)
    previous_limits = tfbridge.set_limits()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _run_command(vars(build_parser().parse_args(arguments)))
    except BrokenPipeError:  # As under `| head`. Python would try to flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _KILLED_BY_SIGNAL + signal.SIGPIPE
    except ArgumentError as error:
        _print_problem("error", error)
        return _BAD_ARGUMENTS
    except (TFBridgeError, OSError) as error:
        _print_problem("error", error)
        return _BAD_DATA
    except KeyboardInterrupt:
        _print_problem("error", "interrupted")
        return _KILLED_BY_SIGNAL + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        tfbridge.set_limits(**previous_limits)


def _exit_on_signal(signal_number: int, _frame: object) -> NoReturn:
    """Raise `SystemExit`, so that a scheduler's SIGTERM cleans up as Ctrl-C does."""
    sys.exit(_KILLED_BY_SIGNAL + signal_number)


def _show_warning(message: object, *_: object, **__: object) -> None:
    _print_problem("warning", message)


def _run_command(options: dict[str, Any]) -> int:
    """Call the command's tool and print its report. Return the exit status."""
    command = options.pop("command")
    as_json = options.pop("json")
    _set_limits(options.pop("limit") or ())
    _check_required_options(command, options)

    if command == "inspect":
        report, lines = _inspect(**options)
    else:
        tool = _TOOLS[command]
        arguments = _tool_arguments(command, options)
        with contextlib.nullcontext() if as_json else _print_bench_steps():
            report = getattr(tfbridge, tool.function_name)(**arguments)
        lines = tool.format_report(report)

    if as_json:
        lines = [json.dumps(report, default=repr)]
    for line in lines:
        print(_make_printable(line, sys.stdout), flush=True)
    if report.get("damage") or report.get("unchecked"):
        return _BAD_DATA
    return _SUCCESS


def _set_limits(settings: Iterable[str]) -> None:
    """Apply each `--limit NAME=N`. A value that is no number is left for `set_limits` to judge."""
    for setting in settings:
        name, _, text = setting.partition("=")
        value: Any = int(text) if text.isdecimal() else text
        tfbridge.set_limits(**{name.replace("-", "_"): value})


def _check_required_options(command: str, options: dict[str, Any]) -> None:
    for name in _REQUIRED_OPTIONS:
        if name in options and options[name] is None:
            flag = name.replace("_", "-")
            raise ArgumentError(f"--{flag} is required. See `tfbridge {command} --help`.")


def _tool_arguments(command: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return the tool's keyword arguments. Options that were not given keep the tool's defaults."""
    arguments = {name: value for name, value in options.items() if value not in (None, [])}
    if command == "windows":
        arguments = _windows_arguments(**arguments)
    if "types" in arguments:
        arguments["types"] = _parse_types(arguments["types"])
    return arguments


def _parse_types(settings: Iterable[str]) -> dict[str, str]:
    """Return the type that each `--type KEY=TYPE` gives to its key."""
    types = {}
    for setting in settings:
        key, _, type_name = setting.rpartition("=")
        types[key] = type_name
    return types


def _windows_arguments(
    output_dir: str, inputs: Sequence[str] = (), positions: Sequence[str] = (), **others: object
) -> dict[str, Any]:
    """Return the arguments of `windows`, with positional paths taken as inputs and output."""
    # Identity tells the default from the same path given on purpose.
    has_output_flag = output_dir is not DEFAULT_WINDOWS_DIR
    if not has_output_flag and positions and len(inputs) + len(positions) > 1:
        *positions, output_dir = positions
        if output_dir == "-" or os.path.isfile(output_dir) or locate(output_dir).is_pattern:
            raise ArgumentError(
                f"the last path is the output directory, and {output_dir} is not one. Add one."
            )
    all_inputs = [*inputs, *positions]
    return {"inputs": all_inputs or DEFAULT_CORPUS, "output_dir": output_dir, **others}


@contextlib.contextmanager
def _print_bench_steps() -> Iterator[None]:
    """Print the steps that `bench` logs where there is no terminal for a progress bar."""
    logger = logging.getLogger("tfbridge.bench")
    handler = logging.StreamHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _inspect(
    paths: list[str],
    sample: int,
    sample_bytes: int,
    records: int | None,
    contact_sheet: str | None,
    index_dir: str | None,
    count: int,
    overwrite: bool,
    **sheet_options: Any,
) -> tuple[Report, Iterable[str]]:
    """Run `inspect`. Return its report, with any contact sheet's, and the lines to print."""
    if contact_sheet is None and any(sheet_options.values()):
        flags = "--transform, --caption-key, --recipe, --train and --image-key"
        raise ArgumentError(f"{flags} need --contact-sheet")
    report = tfbridge.inspect_records(
        paths, sample=sample, records=records or 0, index_dir=index_dir, sample_bytes=sample_bytes
    )
    if contact_sheet is not None:
        report["contact_sheet"] = tfbridge.write_contact_sheet(
            paths, contact_sheet, count, index_dir=index_dir, overwrite=overwrite, **sheet_options
        )
    if records:
        return report, map(json.dumps, report["examples"])
    return report, reports.format_inspect(report)


def _print_problem(severity: str, message: object) -> None:
    print(_make_printable(f"tfbridge: {severity}: {message}", sys.stderr), file=sys.stderr)


def _make_printable(line: str, stream: TextIO) -> str:
    """Escape the characters that are unprintable, or that the stream's encoding lacks."""
    if line.isascii() and line.isprintable():
        return line
    encoding = stream.encoding or "utf-8"
    return reports.escape_unprintable(line).encode(encoding, "backslashreplace").decode(encoding)
