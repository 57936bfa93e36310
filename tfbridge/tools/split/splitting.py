"""Cutting a TFRecord file into one for each GPU, in the layout of SageMaker's channels."""

from __future__ import annotations

from tfbridge.arrays import part_sizes
from tfbridge.errors import ArgumentError, MissingDataError, require_choice, require_int
from tfbridge.records.format.shard import Shard
from tfbridge.storage.discovery import Path, locate
from tfbridge.storage.staging import output_set
from tfbridge.tools.blocks import count, record_blocks, write_blocks
from tfbridge.tools.common import Report

_PART_PATTERN = r"\d+/train_\d+\.tfrecords"


def split_records(
    data_dir: Path,
    gpus_per_host: int = 1,
    num_of_instances: int = 1,
    *,
    remainder: str = "error",
    overwrite: bool = False,
) -> Report:
    """Cut DATA_DIR/train/train.tfrecords into one consecutive part for each GPU of each instance.

    Part p becomes DATA_DIR/train/{p // num_of_instances}/train_{p}.tfrecords, compressed as the
    input is.

    Args:
        data_dir: the directory that holds train/.
        gpus_per_host: the GPUs of one instance, each of which gets a directory.
        num_of_instances: the number of hosts, each of which gets a file in every directory.
        remainder: what to do if the records do not divide evenly. "error" refuses, "drop" leaves
            out the last ones, and "spread" gives some parts one more.
        overwrite: replace existing parts, and remove stale ones.

    Returns:
        A dict.

        `files`: the paths of the parts, in order.
        `records`: the number of records written.
        `dropped`: the number left out, which is 0 unless `remainder` is "drop".
    """
    require_choice("remainder", remainder, ("error", "drop", "spread"))
    num_hosts = require_int("num_of_instances", num_of_instances, 1)
    num_parts = require_int("gpus_per_host", gpus_per_host, 1) * num_hosts
    directory = locate(data_dir) / "train"
    source = directory / "train.tfrecords"
    if not source.is_file():
        raise MissingDataError(f"{source} does not exist. Name the directory that holds train/.")

    shard = Shard.at(source)
    with output_set(directory, "train", _PART_PATTERN, overwrite, [source], depth=1) as output:
        total = count(record_blocks([shard]))
        num_dropped = _num_to_drop(source, total, num_parts, remainder)
        sizes = part_sizes(total - num_dropped, num_parts)
        write_blocks(record_blocks([shard]), sizes, output, shard.compression, left_out=num_dropped)
        # One directory for each local GPU, which holds one file for each host.
        names = [f"{part // num_hosts}/train_{part}.tfrecords" for part in range(num_parts)]
        files = output.publish(names)
    return {"files": files, "records": total - num_dropped, "dropped": num_dropped}


def _num_to_drop(source: str, total: int, num_parts: int, remainder: str) -> int:
    """Return how many of the last records to leave out, or raise if they cannot be divided."""
    if total < num_parts:
        raise ArgumentError(f"{source} has {total} records, too few for {num_parts} parts")
    num_extra = total % num_parts
    if num_extra and remainder == "error":
        raise ArgumentError(
            f"{source} has {total} records, which do not divide into {num_parts} equal parts. "
            f"Pass --remainder drop to leave out the last {num_extra}, or --remainder "
            "spread to give some parts one more."
        )
    return num_extra if remainder == "drop" else 0
