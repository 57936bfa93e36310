"""The commands of the `tfbridge` program, and their flags.

A flag is stored under the keyword of the function that its command calls. Keep the imports light,
as `tfbridge --help` runs them.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

import tfbridge
from tfbridge.errors import ArgumentError

DEFAULT_CORPUS = "./wikicorpus_en_one_article_per_line2.pkl"
DEFAULT_WINDOWS_DIR = "./tfrecords_50264_128/"

_PATHS_HELP = "files, directories, globs or name@N"
_TRANSFORM_HELP = "your own transform, or a function that returns it, as Images runs it"
_ENCODING_HELP = "of the text, such as cp1252; by default UTF-8, UTF-16 or UTF-32, as detected"
_ARRAY_KEY_HELP = "in a JSON file that is one object, the key of the array of rows"

_SUMMARIES = {
    "inspect": "show counts, sizes, the schema, records or images",
    "verify": "check every CRC and list each damaged place",
    "index": "build indexes ahead of time, or exchange them with DALI and tfrecord",
    "windows": "cut token ids or text into shuffled windows",
    "convert": "write the rows of Parquet, CSV or JSON as shards",
    "images": "write a folder of class folders as ImageNet-style shards",
    "optimize": "copy image shards with JPEG restart markers, so that only crops are decoded",
    "split": "cut DATA_DIR/train/train.tfrecords into one file for each GPU",
    "rebalance": "rewrite records or CSV rows into equal shards",
    "bench": "time each stage of loading, and find the best threads, workers and backend",
    "compile": "compile the kernels ahead of the first run, as for a container image",
}
_WITHOUT_OVERWRITE = ("verify", "compile")


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises `ArgumentError` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}. See `{self.prog} --help`.")

    def add_flag(self, name: str, help: str, aliases: Sequence[str] = (), **options: Any) -> None:
        """Add the flag `--name`, with `aliases` and its spelling with underscores hidden from help.

        Both spellings are accepted because the programs that these commands replace differ.
        """
        if options.get("default") is not None:
            help += " (default: %(default)s)"
        underscored = name.replace("-", "_")
        dest = options.pop("dest", underscored)
        self.add_argument(f"--{name}", help=help, dest=dest, **options)

        hidden_flags = [f"--{alias}" for alias in (underscored, *aliases) if alias != name]
        if hidden_flags:
            hidden_options = {**options, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            self.add_argument(*hidden_flags, dest=dest, **hidden_options)

    def add_switch(self, name: str, help: str) -> None:
        """Add a flag that takes no value, and is False unless given."""
        self.add_flag(name, help, action="store_true")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the `tfbridge` program, with a subparser for each command."""
    parser = _Parser(prog="tfbridge", description="Make, mend, examine and time TFRecord files.")
    parser.add_argument("--version", action="version", version=tfbridge.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # No abbreviations: a flag added later would break the scripts that use them.
    commands = {
        name: subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in _SUMMARIES.items()
    }
    _add_inspect_flags(commands["inspect"])
    _add_verify_flags(commands["verify"])
    _add_index_flags(commands["index"])
    _add_windows_flags(commands["windows"])
    _add_convert_flags(commands["convert"])
    _add_images_flags(commands["images"])
    _add_optimize_flags(commands["optimize"])
    _add_split_flags(commands["split"])
    _add_rebalance_flags(commands["rebalance"])
    _add_bench_flags(commands["bench"])
    for name, command in commands.items():
        if name not in _WITHOUT_OVERWRITE:
            command.add_switch("overwrite", "replace existing output")
        command.add_flag(
            "limit", "raise or lower one; may be repeated", metavar="NAME=N", action="append"
        )
        command.add_switch("json", "print the report as JSON")
    return parser


def _add_inspect_flags(command: _Parser) -> None:
    command.add_argument("paths", nargs="+", help=_PATHS_HELP)
    command.add_flag(
        "sample", "records to learn the schema from; 0 for all", type=int, default=1000
    )
    command.add_flag("sample-bytes", "about the most bytes to sample", type=int, default=128 << 20)
    command.add_flag("records", "print the first N records as JSON Lines", type=int, metavar="N")
    command.add_flag("contact-sheet", "write some of the images to this file", metavar="PNG")
    command.add_flag("count", "images on the sheet", type=int, default=24)
    command.add_flag("recipe", "show them after this", choices=["resnet", "imagenet", "darknet"])
    command.add_switch("train", "with the recipe's augmentation")
    command.add_flag("transform", f"show them after {_TRANSFORM_HELP}", metavar="MODULE:NAME")
    command.add_flag("image-key", "the feature that holds them, if not the first found")
    command.add_flag("caption-key", "the feature to write under each; by default the label")
    command.add_flag("index-dir", "where indexes are kept")


def _add_verify_flags(command: _Parser) -> None:
    command.add_argument("paths", nargs="+", help=_PATHS_HELP)


def _add_index_flags(command: _Parser) -> None:
    command.add_argument("paths", nargs="+", help=_PATHS_HELP)
    command.add_flag("index-dir", "where to put them, for index_dir=; by default the user's cache")
    command.add_switch("frames", "index the steps of an RLDS dataset, for Frames")
    command.add_flag(
        "tokenizer", "also count tokens, for packed(): a Hugging Face name or a tokenizer.json"
    )
    command.add_flag("text-key", "the feature that holds the text (default: text)")
    command.add_flag("eos-token", "as given to Tokens")
    command.add_flag("bos-token", "as given to Tokens")
    command.add_flag("from-text", "convert the text indexes here, without scanning", metavar="DIR")
    command.add_flag("to-text", "also write NAME.idx here for each file", metavar="DIR")


def _add_windows_flags(command: _Parser) -> None:
    command.add_argument(
        "positions",
        nargs="*",
        metavar="PATH",
        help="the inputs, with - for standard input, and then the output directory",
    )
    command.add_flag(
        "input-file-path",
        "token files, text, JSON, Parquet, TFRecords or TFDS, joined in order "
        f"(default: {DEFAULT_CORPUS})",
        dest="inputs",
        nargs="+",
        action="extend",
        metavar="PATH",
    )
    command.add_flag(
        "output-file-path", "a directory", dest="output_dir", default=DEFAULT_WINDOWS_DIR
    )
    command.add_flag("seq-length", "tokens in a window", type=int, default=128)
    command.add_flag("stride", "tokens between windows' starts; by default --seq-length", type=int)
    command.add_flag("num-output", "files to write", type=int, default=4)
    command.add_flag("seed", "of the shuffle", type=int, default=0)
    command.add_flag(
        "input-format",
        "where names do not tell. A text file is one document; with text, each line is one",
        choices=[
            "pickle",
            "npy",
            "raw",
            "document",
            "text",
            "json",
            "jsonl",
            "parquet",
            "tfrecord",
        ],
    )
    command.add_flag("dtype", "of raw ids, little-endian", choices=["uint16", "uint32", "int32"])
    command.add_flag("tokenizer", "for text: a Hugging Face name or a tokenizer.json")
    command.add_flag("eos-token", 'ends each document; by default the usual one, and "" for none')
    command.add_flag("bos-token", 'starts each document; by default its own, and "" for none')
    command.add_flag("text-key", "in JSON, Parquet and TFRecords; by default text or input_ids")
    command.add_flag("array-key", _ARRAY_KEY_HELP, metavar="KEY")
    command.add_flag("split", "of a TFDS directory; by default train")
    command.add_flag("encoding", _ENCODING_HELP)


def _add_convert_flags(command: _Parser) -> None:
    command.add_argument("source", nargs="+", help="files, directories, globs, URLs or -")
    command.add_argument("prefix", help="such as shards/train")
    command.add_flag("num-shards", "by default, one for every 128 MiB", type=int)
    command.add_flag("max-shard-bytes", "instead, the most bytes in a shard", type=int)
    command.add_flag("num-workers", "threads; by default one for each core", type=int)
    command.add_switch("shuffle", "write the rows in a random order")
    command.add_flag("seed", "of the shuffle", type=int, default=0)
    command.add_flag("columns", "those to write; by default all", nargs="+", metavar="NAME")
    command.add_flag(
        "type",
        "store a key as int64, float32, text, json, float64 or uint64; may be repeated",
        dest="types",
        action="append",
        metavar="KEY=TYPE",
    )
    formats = ["parquet", "csv", "json", "jsonl"]
    command.add_flag("input-format", "where the names do not tell", choices=formats)
    command.add_flag("header", "the CSV starts with one", action="store_const", const=True)
    _add_no_header_flag(command)
    command.add_flag("names", "of the CSV's columns", nargs="+", metavar="NAME")
    command.add_flag("delimiter", "one character, or tab; by default detected")
    _add_quoting_flag(command)
    command.add_flag("array-key", _ARRAY_KEY_HELP, metavar="KEY")
    command.add_flag("decimal", "the CSV's decimal mark", choices=[".", ","], metavar="MARK")
    command.add_flag("encoding", _ENCODING_HELP)
    command.add_flag("suffix", "ends the shards' names")
    command.add_flag("compression", "of the shards", choices=["gzip", "zlib"])


def _add_images_flags(command: _Parser) -> None:
    command.add_argument("image_dir", help="holds CLASS/IMAGE")
    command.add_argument("output_prefix", help="such as shards/train")
    command.add_flag("num-shards", "by default, one for every 128 MB", type=int)
    classes_help = "a list of the folders, whose first gets label 1; or another split's folder"
    command.add_flag("classes", classes_help, metavar="PATH")
    command.add_flag(
        "save-classes", "write that list, for another split's --classes", metavar="FILE"
    )
    command.add_flag("boxes", "rows of filename, xmin, ymin, xmax, ymax", metavar="CSV")
    command.add_flag("box-units", "of those", choices=["fractions", "pixels"], default="fractions")
    command.add_switch("skip-unmatched-boxes", "leave out boxes for images that are not here")
    _add_quoting_flag(command)
    command.add_flag(
        "exif", "store rotated photographs upright, or not", choices=["apply", "ignore"]
    )
    command.add_flag("bit-depth", "bits used in 16-bit images, such as 12", type=int, metavar="N")
    command.add_flag("encoding", _ENCODING_HELP)
    command.add_flag("seed", "of the shuffle", type=int, default=0)
    command.add_switch("skip-unreadable", "name unreadable files, and write the rest")
    command.add_switch("optimize", "add restart markers, as `tfbridge optimize` does")
    _add_resize_flags(command)


def _add_optimize_flags(command: _Parser) -> None:
    command.add_argument("paths", nargs="+", help=_PATHS_HELP)
    command.add_argument("output_dir", help="gets files of the same names")
    command.add_flag("image-key", "only this feature; may be repeated", action="append")
    _add_resize_flags(command)
    keep_help = "with --short-side, copy this one as it is; may be repeated"
    command.add_flag("keep-feature", keep_help, action="append", metavar="KEY")


def _add_split_flags(command: _Parser) -> None:
    command.add_flag("data-dir", "holds train/ (required)")
    command.add_flag("gpus-per-host", "one directory for each", type=int, default=1)
    command.add_flag(
        "num-of-instances",
        "files in a directory",
        aliases=["num-of0instances"],
        type=int,
        default=1,
    )
    choices = ["error", "drop", "spread"]
    command.add_flag(
        "remainder", "for records that do not divide", choices=choices, default="error"
    )


def _add_rebalance_flags(command: _Parser) -> None:
    command.add_flag("input-path", f"{_PATHS_HELP} (required)", nargs="+", action="extend")
    command.add_flag("output-path", "the start of the shards' names (required)")
    command.add_flag("num-output-files", "shards to write", type=int, default=256)
    command.add_flag("filetype", "of the input", choices=["tfrecord", "csv"], default="tfrecord")
    command.add_flag("suffix", "ends the names; by default tfrecord, with no dot, and none for CSV")
    command.add_flag("compression", "by default, what the suffix says", choices=["gzip", "zlib"])
    command.add_flag(
        "header", "repeat the CSV header in every shard", action="store_const", const=True
    )
    _add_no_header_flag(command)
    command.add_flag("delimiter", "one character, or tab; by default detected")
    _add_quoting_flag(command)
    command.add_flag("encoding", _ENCODING_HELP)
    command.add_flag("runner", "run on Apache Beam", choices=["DirectRunner", "DataflowRunner"])
    command.add_flag("project", "for Dataflow")
    command.add_flag("region", "for Dataflow")
    command.add_flag(
        "beam-option",
        "as in --beam-option=--max_num_workers=20; may be repeated",
        dest="beam_options",
        action="append",
    )


def _add_bench_flags(command: _Parser) -> None:
    command.add_argument("paths", nargs="*", help=f"{_PATHS_HELP}; by default, JPEGs that it draws")
    recipes = ["resnet", "imagenet", "darknet", "none"]
    command.add_flag("recipe", "by default resnet, if the records hold images", choices=recipes)
    command.add_flag("transform", f"time {_TRANSFORM_HELP}", metavar="MODULE:NAME")
    dataset_help = (
        "time your own dataset or loader, or a function that returns it, in place of paths"
    )
    command.add_flag("dataset", dataset_help, metavar="MODULE:NAME")
    command.add_switch("evaluation", "no augmentation, and no shuffle")
    command.add_flag("image-key", "the feature that holds the images, if not the first found")
    command.add_flag("seq-length", "apply Tokens of this length", type=int)
    command.add_flag("batch-size", "by default 64 images, or up to 1,024 other records", type=int)
    orders = ["global", "stream", "none"]
    command.add_flag("shuffle", "by default stream for remote or compressed files", choices=orders)
    command.add_flag("threads", "counts to try, in each process", type=int, nargs="+", metavar="N")
    command.add_flag("workers", "counts to try", type=int, nargs="+", metavar="N")
    backends = ["numba", "python", "tensorflow"]
    command.add_flag("backends", "to try; by default the first two", choices=backends, nargs="+")
    command.add_flag("seconds", "in each trial", type=float, default=1.0)
    command.add_flag("rounds", "trials of each setting", type=int, default=3)
    command.add_flag("chart", "write the results to this SVG or PNG file", metavar="FILE")
    command.add_flag("index-dir", "where indexes are kept")


def _add_quoting_flag(command: _Parser) -> None:
    command.add_flag(
        "quoting",
        'of the CSV: "" in quoted fields, no quoting, \\" in quoted fields, or escapes anywhere',
        choices=["double", "none", "spark", "backslash"],
    )


def _add_resize_flags(command: _Parser) -> None:
    command.add_flag("short-side", "lossy: resize larger images to this", type=int, metavar="N")
    command.add_flag("quality", "of the resized JPEGs, from 1 to 100; by default 90", type=int)


def _add_no_header_flag(command: _Parser) -> None:
    command.add_flag(
        "no-header", "every row is data", dest="header", action="store_const", const=False
    )
