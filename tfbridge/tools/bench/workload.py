"""What `tfbridge bench` loads: a dataset that suits the user's records, or records of its own."""

from __future__ import annotations

import io
import os
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfbridge.errors import ArgumentError, InputError
from tfbridge.example.specs import FeatureList, VarLen
from tfbridge.images.imagenet.recipe import ImageNet
from tfbridge.records.format.writer import RecordWriter
from tfbridge.text.recipe import Tokens
from tfbridge.tools.common import Report
from tfbridge.tools.named_transform import NamedTransform

_IMAGE_BATCH, _RECORD_BATCH, _MAX_BATCH_BYTES = 64, 1024, 32 << 20
_DRAWN_IMAGES, _DRAWN_RECORDS, _TIMES_LISTED = 32, 256, 16


class Workload(NamedTuple):
    """What the benchmark does with the records, in words, as options and as code."""

    description: str
    options: dict[str, Any]  # For `TFRecordShards`.
    argument: str  # The code of the option that is not `batch_size`.
    image_key: str | None = None


def workload_for(
    found: Report,
    recipe: str | None,
    train: bool,
    image_key: str | None,
    seq_length: int | None,
    own: NamedTransform | None = None,
) -> Workload:
    """Return the workload that suits some records: tokens, images, features or raw payloads.

    `found` is their report from `inspect_records`. By default, images are decoded if a feature
    holds one in every sampled record.
    """
    if not found["records"]:
        raise InputError(f"{found['files'][0]['path']} holds no records")
    if seq_length is not None and (recipe or image_key):
        raise ArgumentError("--seq-length is for tokens, and --recipe and --image-key for images")
    if own and (recipe or seq_length is not None):
        raise ArgumentError("--transform takes the place of --recipe and --seq-length")
    batch_size = max(min(_RECORD_BATCH, _MAX_BATCH_BYTES // (found["record_bytes"]["mean"] + 1)), 1)
    if seq_length is not None:
        options: dict[str, Any] = {"transform": Tokens(seq_length), "batch_size": batch_size}
        return Workload(
            f"Tokens({seq_length})", options, f"transform=tfbridge.Tokens({seq_length})"
        )

    with_images = [
        key
        for key, seen in found["features"].items()
        if seen["images"] and seen["present"] == found["sampled"]
        if seen["min_length"] == seen["max_length"] == 1
    ]
    key = image_key or min(with_images, key=lambda key: ("image" not in key, key), default=None)
    if recipe != "none" and (recipe or key or own):
        if key is None or key not in with_images:
            named = f"{key!r} does not" if key else "no feature does"
            raise ArgumentError(
                f"a recipe needs one image in every record, and {named} hold that. Features that "
                f"do: {with_images or 'none'}. To decode nothing, pass --recipe none."
            )
        if own:
            images = own.recipe(key)
            slow = f", with {len(images.python_steps)} step(s) in Python" * bool(
                images.python_steps
            )
            options = {"transform": images, "batch_size": _IMAGE_BATCH}
            return Workload(
                f"{own.name} on {key!r}{slow}", options, f"transform={own.code(key)}", key
            )
        transform = ImageNet(recipe or "resnet", train=train, image_key=key, label_key=None)
        description = f"{recipe or 'resnet'} {'training' if train else 'evaluation'} on {key!r}"
        arguments = f"{recipe or 'resnet'!r}, train={train}, image_key={key!r}, label_key=None"
        options = {"transform": transform, "batch_size": _IMAGE_BATCH}
        return Workload(description, options, f"transform=tfbridge.ImageNet({arguments})", key)

    # Not FixedLen, which one record outside the sample could break.
    features: dict[str, Any] = {
        key: spec(seen["dtypes"][0])
        for spec, section in ((VarLen, "features"), (FeatureList, "feature_lists"))
        for key, seen in found[section].items()
        if len(seen["dtypes"]) == 1
    }
    if not features or "other" in found["kinds"]:
        return Workload(
            "raw payloads", {"features": "raw", "batch_size": batch_size}, "features='raw'"
        )
    specs = (
        f"{key!r}: tfbridge.{type(own).__name__}({own.dtype!r})" for key, own in features.items()
    )
    options = {"features": features, "batch_size": batch_size}
    return Workload(f"{len(features)} feature(s)", options, f"features={{{', '.join(specs)}}}")


def write_photographs(directory: str) -> list[str]:
    """Write a shard of synthetic JPEGs, and return its path repeated, as a list of shards.

    The images have about the size and the detail of ImageNet's.
    """
    rng, images = np.random.default_rng(0), []
    for number in range(_DRAWN_IMAGES):
        size = (500, 375) if number % 4 else (375, 500)
        layers = (
            weight * np.array(Image.fromarray(rng.integers(0, 256, (n, n, 3), "u1")).resize(size))
            for n, weight in ((5, 0.6), (40, 0.25), (300, 0.15))
        )
        file = io.BytesIO()
        Image.fromarray(np.array(sum(layers), "u1")).save(file, "JPEG", quality=92, subsampling=0)
        images.append(file.getvalue())
    with RecordWriter(path := os.path.join(directory, "drawn")) as writer:
        for number in range(_DRAWN_RECORDS):
            writer.write({"image/encoded": images[number % _DRAWN_IMAGES]})
    return [path] * _TIMES_LISTED
