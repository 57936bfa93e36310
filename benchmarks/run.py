"""Run a benchmark, or list them all.

A benchmark is the function `run` in a module of suite/. Its parameters are the options that it
takes, and those without a default are required. The defaults of `only` and `contenders` are also
their choices.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

from measuring.checkouts import compile_kernels
from measuring.processes import THIS_CHECKOUT

BENCHMARKS = {
    "compare": "tfbridge beside Pillow, timm, tf.data, DALI, FFCV, tfrecord and plain loops",
    "against": "loading speed and start-up, beside those of another checkout",
    "bounds": "memory behind a stalled loop, and descriptors and reads under damage",
    "cold-disk": "a shuffled epoch whose files are not in the page cache",
    "converting": "`windows` on text, `convert` on tables, and position ids",
    "converting-against": "the speed of the tools and writers, beside another checkout's",
    "files": "opening very many files of one record each",
    "footprint": "start-up time, memory and the share of time that holds the GIL",
    "frames": "`Frames` beside tf.data, and its memory, reads and opening time",
    "gpu": "scaling over threads, and how much time a ResNet loses to its data",
    "loader": "`Loader` beside a DataLoader, and resuming late in an epoch",
    "overheads": "what loading takes from the training thread, and the counters from loading",
    "packing": "`packed()` beside windows, Grain and the tokenizer; its waste and its planning",
    "raw-arrays": "`RawArray` and `SerializedTensor` beside tf.data",
    "scale": "streaming from S3, the bytes that a rank reads, planning, and larger datasets",
    "tfds": "`TFDSDataset` beside `tfds.load`, and its cached epochs",
    "tools": "`windows` beside a TensorFlow loop, and `rebalance` beside Apache Beam",
    "vision": "detection, segmentation and video beside a DataLoader, and their memory",
    "writing": "`write_batch` beside an Example loop, `write_episodes` beside TFDS, and `map`",
    "sampling": "the time and memory that `select` and `weighted` cost, and what buckets save",
}
OPTIONS_WITH_CHOICES = ("only", "contenders")
# TensorFlow otherwise asks Google's metadata server for credentials, and logs a great deal.
TENSORFLOW_SETTINGS = {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def checkout(text: str) -> Path:
    if not Path(text, "tfbridge").is_dir():
        raise argparse.ArgumentTypeError(f"{text} holds no tfbridge/")
    return Path(text).resolve()


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Run a benchmark. Without a name, list them.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("name", nargs="?", default=None, choices=BENCHMARKS, metavar="NAME")
    add("--options", action="store_true", help="list the benchmark's options and their defaults")
    add("--images", type=folder, metavar="DIR", help="JPEGs, searched recursively")
    add("--other", type=checkout, metavar="CHECKOUT", help="a folder with another tfbridge/")
    add("--rounds", type=positive_int, metavar="N", help="how often each contender runs")
    add("--seconds", type=positive_float, metavar="S", help="on the clock, in each trial")
    add("--only", nargs="+", metavar="PART", help="the workloads or parts to run")
    add("--contenders", nargs="+", metavar="NAME", help="the contenders to run")
    add("--scale", type=positive_float, metavar="F", help="multiplies the amount of data")
    add("--check-only", action="store_true", help="compare the contenders' data, and time nothing")
    add("--chart", type=Path, metavar="FILE", help="an SVG or PNG file to write")
    add("--device", choices=["cuda", "cpu"], help="where the model runs")
    add("--batch-size", type=positive_int, metavar="N")
    add("--size", type=positive_int, metavar="N", help="the side of the model's images")
    return parser


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def print_options(benchmark: Callable[..., None]) -> None:
    for option, parameter in inspect.signature(benchmark).parameters.items():
        if parameter.default is parameter.empty:
            default = "(required)"
        elif option in OPTIONS_WITH_CHOICES:
            default = " ".join(parameter.default)
        else:
            default = parameter.default
        print(f"{flag_of(option):<14}{default}")


def find_mistake(benchmark: Callable[..., None], options: dict[str, object]) -> str | None:
    """Say why the benchmark cannot run with these options, or return None if it can."""
    parameters = inspect.signature(benchmark).parameters
    for option, value in options.items():
        if option not in parameters:
            return f"takes no {flag_of(option)}, only {', '.join(map(flag_of, parameters))}"
        if option in OPTIONS_WITH_CHOICES:
            choices = parameters[option].default
            if unknown := [choice for choice in value if choice not in choices]:
                return f"has no {flag_of(option)} {unknown[0]}. Choose from {', '.join(choices)}"
    for option, parameter in parameters.items():
        if parameter.default is parameter.empty and option not in options:
            return f"needs {flag_of(option)} (with make, {option.upper()}=path)"
    return None


def main() -> None:
    parser = create_parser()
    options = vars(parser.parse_args())
    name = options.pop("name")
    if name is None:
        for name, summary in BENCHMARKS.items():
            print(f"{name:<20}{summary}")
        return

    sys.path.insert(1, str(THIS_CHECKOUT))  # Whichever tfbridge is installed, measure this one.
    os.environ.update(TENSORFLOW_SETTINGS)
    benchmark = importlib.import_module(f"suite.{name.replace('-', '_')}").run
    if options.pop("options", False):
        print_options(benchmark)
        return
    if mistake := find_mistake(benchmark, options):
        parser.error(f"{name} {mistake}")

    sys.stdout.reconfigure(line_buffering=True)
    compile_kernels(THIS_CHECKOUT)
    benchmark(**options)


if __name__ == "__main__":
    main()
