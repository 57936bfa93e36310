"""Write ImageNet-style shards from any folder of JPEGs.

    python benchmarks/shards.py FOLDER OUTPUT_DIR [--records N]

A class is a subfolder or, for images directly in FOLDER, the part of the name before the first
underscore. Training and validation shards hold the same images: they are for trying things out.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from tfbridge import RecordWriter


def write_shards(
    folder: Path,
    prefix: Path,
    num_records: int | None = None,
    num_shards: int = 8,
    distinct: int | None = None,
) -> list[str]:
    """Repeat the folder's first `distinct` JPEGs, or all, to `num_records`. Returns the paths."""
    images = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".jpg", ".jpeg") and not path.name.startswith(".")
    )[:distinct]
    if not images:
        raise SystemExit(f"{folder} holds no .jpg or .jpeg files")
    names = [p.name.partition("_")[0] if p.parent == folder else p.parent.name for p in images]
    labels = {name: number % 1000 + 1 for number, name in enumerate(sorted(set(names)))}
    paths = [f"{prefix}-{shard:05d}-of-{num_shards:05d}" for shard in range(num_shards)]
    for shard, path in enumerate(paths):
        with RecordWriter(path) as writer:
            for record in range(shard, num_records or len(images), num_shards):
                image = record % len(images)
                encoded, label = images[image].read_bytes(), labels[names[image]]
                writer.write({"image/encoded": encoded, "image/class/label": label})
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--records", type=int, help="training records (default: one an image)")
    args = parser.parse_args()
    write_shards(args.folder, args.output_dir / "train", args.records)
    write_shards(args.folder, args.output_dir / "validation", num_shards=2)
