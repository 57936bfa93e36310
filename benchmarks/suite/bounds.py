"""Measure what a pass holds: memory behind a stalled loop, and files and reads under damage.

It needs Linux, and 12 GB of temporary space. Each measurement has a process of its own.
"""

from __future__ import annotations

import gc
import io
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import psutil
from generating.images import IMAGE, LABEL, NUM_SHARDS, find_jpegs
from generating.records import MOTION_FEATURES, SPARSE_KEYS, write_motion, write_sparse_ids
from measuring.machine import peak_resident_mb, read_counter, resident_mb, scaled, scratch_folder
from measuring.processes import in_new_process
from PIL import Image

import tfbridge

BATCHES_DRAWN = 12
STEP_SECONDS = 0.2
EPOCHS = 40
BLOB = {"blob": tfbridge.FixedLen((), "bytes")}
PHOTO_SIZE = (4000, 3000)
TILE_SIDE = 320
DAMAGED_BYTE = 30  # From the start of a record's frame, so within its payload.


def run(
    images: Path, seconds: float = 8, only: Sequence[str] = ("damage", "memory"), scale: float = 1
) -> None:
    """Measure both parts. The stalled loop stands still for `seconds`."""
    with scratch_folder() as scratch:
        if "damage" in only:
            measure_damage(scratch)
        if "memory" in only:
            measure_memory(images, scratch, seconds, scale)


def write_file(path: Path, records: Iterable[dict], compression: str | None = None) -> str:
    with tfbridge.RecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return str(path)


def stalled_peak_mb(files: list[str], options: dict[str, object], stalled_seconds: float) -> float:
    """Return the most that a pass adds, if its loop draws a few batches and then stands still."""
    dataset = tfbridge.TFRecordShards(files, **options)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = resident_mb()
    batches = iter(dataset)
    for _ in itertools.islice(batches, BATCHES_DRAWN):
        time.sleep(STEP_SECONDS)
    time.sleep(stalled_seconds)
    return peak_resident_mb() - before


def make_large_photo(folder: Path) -> bytes:
    """Return a mosaic of the folder's photographs at their own scale, so it has their detail."""
    width, height = PHOTO_SIZE
    mosaic = Image.new("RGB", PHOTO_SIZE)
    corners = itertools.product(range(0, width, TILE_SIDE), range(0, height, TILE_SIDE))
    for corner, path in zip(corners, itertools.cycle(find_jpegs(folder))):
        mosaic.paste(Image.open(path).convert("RGB"), corner)
    file = io.BytesIO()
    mosaic.save(file, "JPEG", quality=90)
    return file.getvalue()


def measure_memory(images: Path, scratch: Path, stalled_seconds: float, scale: float) -> None:
    def report(title: str, files: list[str], **options: object) -> None:
        peak = in_new_process(stalled_peak_mb, files, options, stalled_seconds)
        print(f"{title:<60}{peak:>7,.0f} MB")

    def write_blobs(size: int, count: int) -> str:
        blob = np.random.default_rng(0).bytes(scaled(size, scale))
        return write_file(scratch / f"blobs-{size}", [{"blob": blob}] * count)

    blobs = {"features": BLOB, "batch_size": 1, "num_threads": 32}
    large = [write_blobs(30_000_000, 25)] * 8
    report("30 MB records, 32 threads", large, **blobs)
    report("the same, shuffled", large, shuffle=True, **blobs)
    report("the same, streamed", large, shuffle="stream", **blobs)
    report("the same, unbatched", large, features=BLOB, num_threads=32)
    report("the same, skipping", large, on_error="skip", **blobs)
    huge = [write_blobs(200_000_000, 4)] * 10
    report("200 MB records, 8 threads", huge, features=BLOB, batch_size=1, num_threads=8)

    motion = write_motion(scratch / "motion", scaled(256, scale, NUM_SHARDS)) * 8
    arrays = {key: tfbridge.FixedLen(*spec) for key, spec in MOTION_FEATURES.items()}
    options = {"features": arrays, "batch_size": 16, "num_threads": 32}
    report("large arrays, batches of 16, 32 threads", motion, **options)
    report("the same, read_ahead of 500 MB", motion, read_ahead=500_000_000, **options)
    sparse = write_sparse_ids(scratch / "sparse", scaled(16384, scale, NUM_SHARDS)) * 16
    lists = dict.fromkeys(SPARSE_KEYS, tfbridge.VarLen("int64"))
    options = {"features": lists, "batch_size": 1024, "num_threads": 32}
    report("wide records, batches of 1,024, 32 threads", sparse, **options)
    report("the same, read_ahead of 500 MB", sparse, read_ahead=500_000_000, **options)

    photo = make_large_photo(images)
    photos = write_file(scratch / "photos", [{IMAGE: photo, LABEL: 1}] * scaled(256, scale))
    report(
        f"12-megapixel photos of {len(photo) / 1e6:.1f} MB, batches of 64, 32 threads",
        [photos] * 16,
        transform=tfbridge.ImageNet(),
        batch_size=64,
        num_threads=32,
    )

    sizes = [100] * scaled(100_000, scale) + [2_000_000] * scaled(1500, scale)
    skewed = write_file(scratch / "skewed", ({"blob": bytes(size)} for size in sizes))
    report(
        "streaming 2 MB records after many tiny ones",
        [skewed],
        features=BLOB,
        batch_size=64,
        shuffle="stream",
        rank=63,
        world_size=64,
    )


def count_leftovers(files: list[str], temporary_folder: str) -> tuple[list[int], list[int]]:
    """Return the descriptors, and the bytes of temporary files, that each epoch leaves behind."""
    tempfile.tempdir = temporary_folder
    logging.disable()
    dataset = tfbridge.TFRecordShards(files, "raw", batch_size=64, shuffle=True, on_error="skip")
    descriptors = []
    temporary_bytes = []
    gc.disable()
    for epoch in range(EPOCHS):
        dataset.set_epoch(epoch)
        assert sum(map(len, dataset)) == dataset.num_records
        assert dataset.num_skipped
        descriptors.append(psutil.Process().num_fds())
        temporary_bytes.append(count_bytes_in(temporary_folder))
    return descriptors, temporary_bytes


def count_bytes_in(folder: str) -> int:
    """Count the bytes of a folder's files, with those that are deleted but still open here."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    open_files = [link for link in links if os.readlink(link).startswith(folder)]
    return sum(path.stat().st_size for path in [*open_files, *Path(folder).rglob("*")])


def read_amplification(path: str) -> float:
    """Return the bytes that a pass reads, for each byte of the file."""
    logging.disable()
    dataset = tfbridge.TFRecordShards(path, BLOB, batch_size=2048, on_error="skip", max_skipped=1.0)
    before = read_counter("io", "rchar")
    assert sum(1 for _ in dataset) == len(dataset)
    return (read_counter("io", "rchar") - before) / os.path.getsize(path)


def damage(path: str, share: float, count: int) -> None:
    """Flip a bit in a share of a file's `count` records, which must be of one size."""
    data = bytearray(Path(path).read_bytes())
    frame_bytes = len(data) // count
    for record in np.random.default_rng(0).choice(count, round(share * count), replace=False):
        data[frame_bytes * record + DAMAGED_BYTE] ^= 1
    Path(path).write_bytes(data)


def measure_damage(scratch: Path) -> None:
    record = {"blob": bytes(1000)}
    files = [
        write_file(scratch / f"part-{number}", [record] * 50, compression)
        for number, compression in enumerate([None, "gzip"] * 20)
    ]
    damage(files[0], share=0.04, count=50)
    (scratch / "tmp").mkdir()
    descriptors, temporary = in_new_process(count_leftovers, files, str(scratch / "tmp"))
    print(f"descriptors after each of {EPOCHS} epochs: {min(descriptors)} to {max(descriptors)}")
    print(f"bytes in TMPDIR after each: {min(temporary):,} to {max(temporary):,}")

    path = write_file(scratch / "damaged", [record] * 40_000)
    damage(path, share=0.009, count=40_000)
    amplification = in_new_process(read_amplification, path)
    print(f"bytes read at 0.9% damage, times the file: {amplification:.2f}")
