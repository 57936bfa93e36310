"""Measure what a pass holds: memory behind a stalled loop, and files and reads under damage.

    python benchmarks/bounds.py FOLDER_OF_JPEGS

It needs Linux, and 12 GB of temporary space. Each measurement has a process of its own.
"""

from __future__ import annotations

import argparse
import gc
import io
import itertools
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image
from rounds import apart, counter

import tfbridge
from tfbridge import FixedLen

DRAWN, STALLED_SECONDS, EPOCHS = 12, 8, 40
BLOB = {"blob": FixedLen((), "bytes")}


def write(path: Path, records: Any, compression: str | None = None) -> str:
    with tfbridge.RecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return str(path)


def stalled_peak(files: list[str], options: dict[str, Any]) -> float:
    """The most MB that a pass adds, if its loop draws a few batches and then stands still."""
    if options.pop("is_imagenet", False):
        options["transform"] = tfbridge.ImageNet()
    dataset = tfbridge.TFRecordShards(files, **options)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, batches = counter("status", "VmRSS"), iter(dataset)
    for _ in itertools.islice(batches, DRAWN):
        time.sleep(0.2)
    time.sleep(STALLED_SECONDS)
    return (counter("status", "VmHWM") - before) * 1024 / 1e6


def twelve_megapixels(folder: Path) -> bytes:
    """A mosaic of the folder's photographs at their own scale, so that it has their detail."""
    paths = sorted(own for own in folder.rglob("*") if own.suffix.lower() in (".jpg", ".jpeg"))
    mosaic, file = Image.new("RGB", (4000, 3000)), io.BytesIO()
    corners = itertools.product(range(0, 4000, 320), range(0, 3000, 320))
    for corner, path in zip(corners, itertools.cycle(paths)):
        mosaic.paste(Image.open(path).convert("RGB"), corner)
    mosaic.save(file, "JPEG", quality=90)
    return file.getvalue()


def measure_memory(folder: Path, scratch: Path) -> None:
    rng, photo = np.random.default_rng(0), twelve_megapixels(folder)
    large = [write(scratch / "30", [{"blob": rng.bytes(30_000_000)}] * 25)] * 8
    huge = [write(scratch / "200", [{"blob": rng.bytes(200_000_000)}] * 4)] * 10
    photos = [write(scratch / "photos", [{"image/encoded": photo, "image/class/label": 1}] * 256)]
    sizes = [100] * 100_000 + [2_000_000] * 1500
    skewed = [write(scratch / "skewed", ({"blob": bytes(size)} for size in sizes))]
    blobs = {"features": BLOB, "batch_size": 1, "num_threads": 32}
    for title, files, options in [
        ("30 MB records, 32 threads", large, blobs),
        ("the same, shuffled", large, {**blobs, "shuffle": True}),
        ("the same, streamed", large, {**blobs, "shuffle": "stream"}),
        ("the same, unbatched", large, {**blobs, "batch_size": None}),
        ("the same, skipping", large, {**blobs, "on_error": "skip"}),
        ("200 MB records, 8 threads", huge, {**blobs, "num_threads": 8}),
        (
            f"12-megapixel photos of {len(photo) / 1e6:.1f} MB, batches of 64, 32 threads",
            photos * 16,
            {"is_imagenet": True, "batch_size": 64, "num_threads": 32},
        ),
        (
            "streaming 2 MB records after many tiny ones",
            skewed,
            {"features": BLOB, "batch_size": 64, "shuffle": "stream", "rank": 63, "world_size": 64},
        ),
    ]:
        print(f"{title:<60}{apart(stalled_peak, files, options):>7,.0f} MB", flush=True)


def held_in_epochs(files: list[str], scratch: str) -> tuple[list[int], list[int]]:
    """The descriptors, and the bytes of temporary files, that each epoch leaves behind."""
    tempfile.tempdir = scratch
    logging.disable()
    options = {"batch_size": 64, "shuffle": True, "on_error": "skip"}
    dataset, descriptors, temporary = tfbridge.TFRecordShards(files, "raw", **options), [], []
    gc.disable()
    for epoch in range(EPOCHS):
        dataset.set_epoch(epoch)
        assert sum(map(len, dataset)) == dataset.num_records and dataset.num_skipped
        links = [own for own in Path("/proc/self/fd").iterdir() if own.exists()]
        spools = [own for own in links if os.readlink(own).startswith(scratch)]
        descriptors.append(psutil.Process().num_fds())
        temporary.append(sum(own.stat().st_size for own in [*spools, *Path(scratch).rglob("*")]))
    return descriptors, temporary


def times_read(path: str) -> float:
    logging.disable()
    options = {"batch_size": 2048, "on_error": "skip", "max_skipped": 1.0}
    dataset = tfbridge.TFRecordShards(path, BLOB, **options)
    before = counter("io", "rchar")
    assert sum(1 for _ in dataset) == len(dataset)
    return (counter("io", "rchar") - before) / os.path.getsize(path)


def damage(path: str, share: float, count: int) -> str:
    data = bytearray(Path(path).read_bytes())
    for record in np.random.default_rng(0).choice(count, round(share * count), replace=False):
        data[len(data) // count * record + 30] ^= 1
    Path(path).write_bytes(data)
    return path


def measure_damage(scratch: Path) -> None:
    records = [{"blob": bytes(1000)}] * 50
    files = [write(scratch / f"part-{n}", records, "gzip" if n % 2 else None) for n in range(40)]
    damage(files[0], 0.04, 50)
    (scratch / "tmp").mkdir()
    descriptors, temporary = apart(held_in_epochs, files, str(scratch / "tmp"))
    print(f"descriptors after each of {EPOCHS} epochs: {min(descriptors)} to {max(descriptors)}")
    print(f"bytes in TMPDIR after each: {min(temporary):,} to {max(temporary):,}")
    path = damage(write(scratch / "damaged", records * 800), 0.009, 40_000)
    print(f"bytes read at 0.9% damage, times the file: {apart(times_read, path):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="JPEGs, searched recursively")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as scratch:
        os.environ["TFBRIDGE_CACHE"] = scratch
        measure_damage(Path(scratch))
        measure_memory(args.folder, Path(scratch))


if __name__ == "__main__":
    main()
