"""Write the small datasets that the examples in the manual read.

python examples/sample_data.py sample && cd sample
"""

from __future__ import annotations

import argparse
import io
import json
import random
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import drawn_episodes
import drawn_shapes
import made_up_text
import numpy as np
from PIL import Image, ImageDraw

from tfbridge import RecordWriter, encode_sequence_example

Record = dict[str, Any]

TFDS_FEATURES = "tensorflow_datasets.core.features"
SCENE_SIDE = 96
MASK_PALETTE = [0, 0, 0, 255, 0, 0, 0, 255, 0]  # The background, and two classes.


def write_sample_data(directory: Path) -> None:
    """Write every dataset into a new directory."""
    directory.mkdir(parents=True)
    rng = random.Random(0)
    write(directory / "train-0", (labelled_image(number, rng) for number in range(200)))
    write(directory / "test-0", (labelled_image(number, rng) for number in range(20)))
    write(directory / "text-0", map(sentence, range(100)))
    write(directory / "scenes-0", (scene(rng) for _ in range(16)))
    write(directory / "videos-0", map(video, range(8)))
    write(directory / "scans-0", map(scan, range(4)))
    write(directory / "messages-0", map(list_of_numbers, range(1, 5)))
    write_tfds_shapes(directory / "tensorflow_datasets" / "shapes" / "1.0.0", rng)
    drawn_episodes.write_datasets(directory / "tensorflow_datasets")
    made_up_text.write_tokenizer(directory / "tokenizer.json")
    made_up_text.write_documents(directory / "web-0", [rng.randint(5, 80) for _ in range(200)], rng)
    made_up_text.write_documents(directory / "books-0", [2000] * 4, rng)


def write(path: Path, records: Iterable[Record | bytes]) -> None:
    with RecordWriter(path) as writer:
        for record in records:
            writer.write(record)


def labelled_image(number: int, rng: random.Random) -> Record:
    """Return a record as in ImageNet's shards, whose labels count from 1."""
    label = number % len(drawn_shapes.SHAPES)
    return {
        "image/encoded": drawn_shapes.draw_picture(drawn_shapes.SHAPES[label], rng),
        "image/class/label": label + 1,
        "image/filename": f"{number}.jpg",
    }


def sentence(number: int) -> Record:
    """Return a record with a label, and with 1 to 9 token ids."""
    return {"label": number % 2, "tokens": list(range(number % 9 + 1))}


def scene(rng: random.Random) -> Record:
    """Return an image with one or two squares, their boxes and classes, and a mask of them."""
    mask = Image.new("P", (SCENE_SIDE, SCENE_SIDE))
    mask.putpalette(MASK_PALETTE)
    classes = list(range(1, rng.randint(1, 2) + 1))
    boxes = []
    for label in classes:
        left = rng.randrange(SCENE_SIDE - 32)
        top = rng.randrange(SCENE_SIDE - 32)
        boxes.append((left, top, left + 32, top + 32))
        ImageDraw.Draw(mask).rectangle(boxes[-1], fill=label)
    record: Record = {
        "image/encoded": encode(mask.convert("RGB"), "JPEG"),
        "image/mask": encode(mask, "PNG"),
        "image/object/class/label": classes,
    }
    fractions = np.array(boxes, np.float32) / SCENE_SIDE
    for side, values in zip(("xmin", "ymin", "xmax", "ymax"), fractions.T):
        record[f"image/object/bbox/{side}"] = values
    return record


def video(number: int) -> bytes:
    """Return a SequenceExample of a square that moves right or down, with a JPEG for each frame."""
    label = number % 2
    frames = []
    for step in range(40):
        frame = Image.new("RGB", (SCENE_SIDE, SCENE_SIDE), "navy")
        left, top = (32, step) if label else (step, 32)
        ImageDraw.Draw(frame).rectangle((left, top, left + 32, top + 32), fill="gold")
        frames.append(encode(frame, "JPEG"))
    return encode_sequence_example({"clip/label/index": label}, {"image/encoded": frames})


def scan(number: int) -> Record:
    """Return a record of raw arrays: a volume, and `number` points."""
    return {
        "volume": np.full((8, 16, 16), number, np.float16).tobytes(),
        "points": np.ones((number, 3), np.float32).tobytes(),
    }


def list_of_numbers(count: int) -> bytes:
    """Return a serialized `google.protobuf.ListValue` of so many numbers."""
    value = b"\x11" + struct.pack("<d", 2.0)  # Field 2 of a Value is a double.
    return (b"\x0a" + bytes([len(value)]) + value) * count


def write_tfds_shapes(directory: Path, rng: random.Random) -> None:
    """Write a dataset of images and labels, laid out as TFDS prepares one."""
    directory.mkdir(parents=True)
    num_classes = len(drawn_shapes.SHAPES)
    records = []
    for number in range(60):
        jpeg = drawn_shapes.draw_picture(drawn_shapes.SHAPES[number % num_classes], rng)
        image = Image.open(io.BytesIO(jpeg)).resize((32, 32))
        records.append({"image": encode(image, "PNG"), "label": number % num_classes})
    write(directory / "shapes-train.tfrecord-00000-of-00001", records)
    info = {
        "name": "shapes",
        "version": "1.0.0",
        "splits": [{"name": "train", "shardLengths": [len(records)]}],
        "supervisedKeys": {"input": "image", "output": "label"},
    }
    features = {
        "image": {
            "pythonClassName": f"{TFDS_FEATURES}.image_feature.Image",
            "image": {"shape": {"dimensions": [32, 32, 3]}},
        },
        "label": {
            "pythonClassName": f"{TFDS_FEATURES}.class_label_feature.ClassLabel",
            "classLabel": {"numClasses": num_classes},
        },
    }
    description = {
        "pythonClassName": f"{TFDS_FEATURES}.features_dict.FeaturesDict",
        "featuresDict": {"features": features},
    }
    (directory / "dataset_info.json").write_text(json.dumps(info))
    (directory / "features.json").write_text(json.dumps(description))
    (directory / "label.labels.txt").write_text("\n".join(drawn_shapes.SHAPES))


def encode(image: Image.Image, format: str) -> bytes:
    file = io.BytesIO()
    image.save(file, format)
    return file.getvalue()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="a directory that does not exist yet")
    directory = parser.parse_args().directory
    if directory.exists():
        parser.error(f"{directory} exists. Name a new directory.")
    write_sample_data(directory)
