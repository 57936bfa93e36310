"""The flags of each command. Their names are the keywords of the function that it calls."""

from __future__ import annotations

import argparse
from typing import Any, NoReturn

import tfbridge
from tfbridge.errors import ArgumentError

CORPUS, WINDOWS = "./wikicorpus_en_one_article_per_line2.pkl", "./tfrecords_50264_128/"

_PATHS = "files, directories, globs or name@N"
_TRANSFORM = "your own transform, or a function that returns it, as Images runs it"
_ENCODING = "of the text, such as cp1252; by default UTF-8, UTF-16 or UTF-32, as detected"
_ARRAY_KEY = "in a JSON file that is one object, the key of the array of rows"


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises `ArgumentError` where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise ArgumentError(f"{message}. See `{self.prog} --help`.")

    def flag(self, name: str, help: str, *aliases: str, **options: Any) -> None:
        """Add the flag `--name`, with `aliases` and its spelling with underscores hidden from help.

        Both spellings are accepted because the programs that these commands replace differ.
        """
        if options.get("default") is not None:
            help += " (default: %(default)s)"
        dest = options.pop("dest", name.replace("-", "_"))
        self.add_argument(f"--{name}", help=help, dest=dest, **options)
        others = [f"--{other}" for other in {name.replace("-", "_"), *aliases} - {name}]
        if others:
            hidden = {**options, "default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            self.add_argument(*others, dest=dest, **hidden)

    def switch(self, name: str, help: str) -> None:
        """Add a flag that takes no value, and is False unless given."""
        self.flag(name, help, action="store_true")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the `tfbridge` command, with a subparser for each tool.

    The docstring of each function that adds a command's flags is that command's help text.
    """
    parser = _Parser(prog="tfbridge", description="Make, mend, examine and time TFRecord files.")
    parser.add_argument("--version", action="version", version=tfbridge.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add_flags in (
        _inspect,
        _verify,
        _index,
        _windows,
        _convert,
        _images,
        _optimize,
        _split,
        _rebalance,
        _bench,
        _compile,
    ):
        name, summary = add_flags.__name__.lstrip("_"), add_flags.__doc__
        # No abbreviations: a flag added later would break the scripts that use them.
        command: Any = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        add_flags(command)
        if name not in ("verify", "compile"):
            command.switch("overwrite", "replace existing output")
        command.flag(
            "limit", "raise or lower one; may be repeated", metavar="NAME=N", action="append"
        )
        command.switch("json", "print the report as JSON")
    return parser


def _inspect(command: _Parser) -> None:
    """show counts, sizes, the schema, records or images"""
    command.add_argument("paths", nargs="+", help=_PATHS)
    command.flag("sample", "records to learn the schema from; 0 for all", type=int, default=1000)
    command.flag("sample-bytes", "about the most bytes to sample", type=int, default=128 << 20)
    command.flag("records", "print the first N records as JSON Lines", type=int, metavar="N")
    command.flag("contact-sheet", "write some of the images to this file", metavar="PNG")
    command.flag("count", "images on the sheet", type=int, default=24)
    command.flag("recipe", "show them after this", choices=["resnet", "imagenet", "darknet"])
    command.switch("train", "with the recipe's augmentation")
    command.flag("transform", f"show them after {_TRANSFORM}", metavar="MODULE:NAME")
    command.flag("image-key", "the feature that holds them, if not the first found")
    command.flag("caption-key", "the feature to write under each; by default the label")
    command.flag("index-dir", "where indexes are kept")


def _verify(command: _Parser) -> None:
    """check every CRC and list each damaged place"""
    command.add_argument("paths", nargs="+", help=_PATHS)


def _index(command: _Parser) -> None:
    """build indexes ahead of time, or exchange them with DALI and tfrecord"""
    command.add_argument("paths", nargs="+", help=_PATHS)
    command.flag("index-dir", "where to put them, for index_dir=; by default the user's cache")
    command.switch("frames", "index the steps of an RLDS dataset, for Frames")
    command.flag("from-text", "convert the text indexes here, without scanning", metavar="DIR")
    command.flag("to-text", "also write NAME.idx here for each file", metavar="DIR")


def _windows(command: _Parser) -> None:
    """cut token ids or text into shuffled windows"""
    command.add_argument(
        "positions",
        nargs="*",
        metavar="PATH",
        help="the inputs, with - for standard input, and then the output directory",
    )
    command.flag(
        "input-file-path",
        f"token files, text, JSON, Parquet, TFRecords or TFDS, joined in order (default: {CORPUS})",
        dest="inputs",
        nargs="+",
        action="extend",
        metavar="PATH",
    )
    command.flag("output-file-path", "a directory", dest="output_dir", default=WINDOWS)
    command.flag("seq-length", "tokens in a window", type=int, default=128)
    command.flag("stride", "tokens between windows' starts; by default --seq-length", type=int)
    command.flag("num-output", "files to write", type=int, default=4)
    command.flag("seed", "of the shuffle", type=int, default=0)
    command.flag(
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
    command.flag("dtype", "of raw ids, little-endian", choices=["uint16", "uint32", "int32"])
    command.flag("tokenizer", "for text: a Hugging Face name or a tokenizer.json")
    command.flag("eos-token", 'ends each document; by default the usual one, and "" for none')
    command.flag("bos-token", 'starts each document; by default its own, and "" for none')
    command.flag("text-key", "in JSON, Parquet and TFRecords; by default text or input_ids")
    command.flag("array-key", _ARRAY_KEY, metavar="KEY")
    command.flag("split", "of a TFDS directory; by default train")
    command.flag("encoding", _ENCODING)


def _convert(command: _Parser) -> None:
    """write the rows of Parquet, CSV or JSON as shards"""
    command.add_argument("source", nargs="+", help="files, directories, globs, URLs or -")
    command.add_argument("prefix", help="such as shards/train")
    command.flag("num-shards", "by default, one for every 128 MiB", type=int)
    command.flag("max-shard-bytes", "instead, the most bytes in a shard", type=int)
    command.flag("num-workers", "threads; by default one for each core", type=int)
    command.switch("shuffle", "write the rows in a random order")
    command.flag("seed", "of the shuffle", type=int, default=0)
    command.flag("columns", "those to write; by default all", nargs="+", metavar="NAME")
    command.flag(
        "type",
        "store a key as int64, float32, text, json, float64 or uint64; may be repeated",
        dest="types",
        action="append",
        metavar="KEY=TYPE",
    )
    formats = ["parquet", "csv", "json", "jsonl"]
    command.flag("input-format", "where the names do not tell", choices=formats)
    command.flag("header", "the CSV starts with one", action="store_const", const=True)
    command.flag("no-header", "every row is data", dest="header", action="store_const", const=False)
    command.flag("names", "of the CSV's columns", nargs="+", metavar="NAME")
    command.flag("delimiter", "one character, or tab; by default detected")
    _add_quoting(command)
    command.flag("array-key", _ARRAY_KEY, metavar="KEY")
    command.flag("decimal", "the CSV's decimal mark", choices=[".", ","], metavar="MARK")
    command.flag("encoding", _ENCODING)
    command.flag("suffix", "ends the shards' names")
    command.flag("compression", "of the shards", choices=["gzip", "zlib"])


def _add_quoting(command: _Parser) -> None:
    command.flag(
        "quoting",
        'of the CSV: "" in quoted fields, no quoting, \\" in quoted fields, or escapes anywhere',
        choices=["double", "none", "spark", "backslash"],
    )


def _images(command: _Parser) -> None:
    """write a folder of class folders as ImageNet-style shards"""
    command.add_argument("image_dir", help="holds CLASS/IMAGE")
    command.add_argument("output_prefix", help="such as shards/train")
    command.flag("num-shards", "by default, one for every 128 MB", type=int)
    classes = "a list of the folders, whose first gets label 1; or another split's folder"
    command.flag("classes", classes, metavar="PATH")
    command.flag("save-classes", "write that list, for another split's --classes", metavar="FILE")
    command.flag("boxes", "rows of filename, xmin, ymin, xmax, ymax", metavar="CSV")
    command.flag("box-units", "of those", choices=["fractions", "pixels"], default="fractions")
    command.switch("skip-unmatched-boxes", "leave out boxes for images that are not here")
    _add_quoting(command)
    command.flag("exif", "store rotated photographs upright, or not", choices=["apply", "ignore"])
    command.flag("bit-depth", "bits used in 16-bit images, such as 12", type=int, metavar="N")
    command.flag("encoding", _ENCODING)
    command.flag("seed", "of the shuffle", type=int, default=0)
    command.switch("skip-unreadable", "name unreadable files, and write the rest")
    command.switch("optimize", "add restart markers, as `tfbridge optimize` does")
    _add_shrinking(command)


def _add_shrinking(command: _Parser) -> None:
    command.flag("short-side", "lossy: resize larger images to this", type=int, metavar="N")
    command.flag("quality", "of the resized JPEGs, from 1 to 100; by default 90", type=int)


def _optimize(command: _Parser) -> None:
    """copy image shards with JPEG restart markers, so that only crops are decoded"""
    command.add_argument("paths", nargs="+", help=_PATHS)
    command.add_argument("output_dir", help="gets files of the same names")
    command.flag("image-key", "only this feature; may be repeated", action="append")
    _add_shrinking(command)
    kept = "with --short-side, copy this one as it is; may be repeated"
    command.flag("keep-feature", kept, action="append", metavar="KEY")


def _split(command: _Parser) -> None:
    """cut DATA_DIR/train/train.tfrecords into one file for each GPU"""
    command.flag("data-dir", "holds train/ (required)")
    command.flag("gpus-per-host", "one directory for each", type=int, default=1)
    command.flag(
        "num-of-instances", "files in a directory", "num-of0instances", type=int, default=1
    )
    choices = ["error", "drop", "spread"]
    command.flag("remainder", "for records that do not divide", choices=choices, default="error")


def _rebalance(command: _Parser) -> None:
    """rewrite records or CSV rows into equal shards"""
    command.flag("input-path", f"{_PATHS} (required)", nargs="+", action="extend")
    command.flag("output-path", "the start of the shards' names (required)")
    command.flag("num-output-files", "shards to write", type=int, default=256)
    command.flag("filetype", "of the input", choices=["tfrecord", "csv"], default="tfrecord")
    command.flag("suffix", "ends the names; by default tfrecord, with no dot, and none for CSV")
    command.flag("compression", "by default, what the suffix says", choices=["gzip", "zlib"])
    command.flag("header", "repeat the CSV header in every shard", action="store_const", const=True)
    command.flag("no-header", "every row is data", dest="header", action="store_const", const=False)
    command.flag("delimiter", "one character, or tab; by default detected")
    _add_quoting(command)
    command.flag("encoding", _ENCODING)
    command.flag("runner", "run on Apache Beam", choices=["DirectRunner", "DataflowRunner"])
    command.flag("project", "for Dataflow")
    command.flag("region", "for Dataflow")
    command.flag(
        "beam-option",
        "as in --beam-option=--max_num_workers=20; may be repeated",
        dest="beam_options",
        action="append",
    )


def _bench(command: _Parser) -> None:
    """time each stage of loading, and find the best threads, workers and backend"""
    command.add_argument("paths", nargs="*", help=f"{_PATHS}; by default, JPEGs that it draws")
    recipes = ["resnet", "imagenet", "darknet", "none"]
    command.flag("recipe", "by default resnet, if the records hold images", choices=recipes)
    command.flag("transform", f"time {_TRANSFORM}", metavar="MODULE:NAME")
    command.switch("evaluation", "no augmentation, and no shuffle")
    command.flag("image-key", "the feature that holds the images, if not the first found")
    command.flag("seq-length", "apply Tokens of this length", type=int)
    command.flag("batch-size", "by default 64 images, or up to 1,024 other records", type=int)
    orders = ["global", "stream", "none"]
    command.flag("shuffle", "by default stream for remote or compressed files", choices=orders)
    command.flag("threads", "counts to try, in each process", type=int, nargs="+", metavar="N")
    command.flag("workers", "counts to try", type=int, nargs="+", metavar="N")
    backends = ["numba", "python", "tensorflow"]
    command.flag("backends", "to try; by default the first two", choices=backends, nargs="+")
    command.flag("seconds", "in each trial", type=float, default=1.0)
    command.flag("rounds", "trials of each setting", type=int, default=3)
    command.flag("chart", "write the results to this SVG or PNG file", metavar="FILE")
    command.flag("index-dir", "where indexes are kept")


def _compile(command: _Parser) -> None:
    """compile the kernels ahead of the first run, as for a container image"""
