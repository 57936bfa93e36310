"""Choosing what `tfbridge bench` does with the user's records, or making records for it.

The `inspection` that these functions take is the records' report from `inspect_records`.
"""

from __future__ import annotations

import io
import os
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfbridge.errors import ArgumentError, InputError
from tfbridge.example.specs import FeatureList, VarLen
from tfbridge.images.imagenet.recipe import ImageNet
from tfbridge.text.recipe import Tokens
from tfbridge.tools.common import Report
from tfbridge.tools.named_transform import NamedTransform
from tfbridge.writing.writers import RecordWriter

_IMAGE_BATCH_SIZE = 64
_MAX_RECORD_BATCH_SIZE = 1024
_MAX_BATCH_BYTES = 32 << 20

_SYNTHETIC_IMAGES = 32
_SYNTHETIC_RECORDS = 256
_SHARD_REPEATS = 16
# A synthetic image is a weighted sum of noise at several scales: (cells across, weight).
_NOISE_LAYERS = ((5, 0.6), (40, 0.25), (300, 0.15))


class Workload(NamedTuple):
    """What the benchmark does with the records, in words, as options and as source code."""

    description: str
    batch_size: int
    options: dict[str, Any]  # The `transform` or the `features` for `TFRecordShards`.
    options_source: str
    image_key: str | None = None
    import_line: str = ""  # What `options_source` needs besides tfbridge.


def choose_workload(
    inspection: Report,
    recipe: str | None,
    train: bool,
    image_key: str | None,
    seq_length: int | None,
    transform: NamedTransform | None,
) -> Workload:
    """Return the workload that suits some records: tokens, images, features or raw payloads.

    By default, images are decoded if a feature holds one in every sampled record.
    """
    if not inspection["records"]:
        raise InputError(f"{inspection['files'][0]['path']} holds no records")
    if seq_length is not None and (recipe or image_key):
        raise ArgumentError("--seq-length is for tokens, and --recipe and --image-key for images")
    if transform and (recipe or seq_length is not None):
        raise ArgumentError("--transform takes the place of --recipe and --seq-length")
    if seq_length is not None:
        return _tokens_workload(inspection, seq_length)

    image_keys = _keys_with_one_image(inspection)
    key = image_key or min(image_keys, key=lambda name: ("image" not in name, name), default=None)
    wants_images = recipe != "none" and (recipe or key or transform)
    if not wants_images:
        return _features_workload(inspection)
    if key is None or key not in image_keys:
        subject = f"{key!r} does not" if key else "no feature does"
        raise ArgumentError(
            f"a recipe needs one image in every record, and {subject} hold that. Features that "
            f"do: {image_keys or 'none'}. To decode nothing, pass --recipe none."
        )
    if transform:
        return _transform_workload(transform, key)
    return _imagenet_workload(recipe or "resnet", train, key)


def _keys_with_one_image(inspection: Report) -> list[str]:
    """Return the features that hold exactly one image in every sampled record."""
    keys = []
    for key, summary in inspection["features"].items():
        is_in_every_record = summary["present"] == inspection["sampled"]
        has_one_value = summary["min_length"] == summary["max_length"] == 1
        if summary["images"] and is_in_every_record and has_one_value:
            keys.append(key)
    return keys


def _record_batch_size(inspection: Report) -> int:
    num_fitting: int = _MAX_BATCH_BYTES // (inspection["record_bytes"]["mean"] + 1)
    return max(min(_MAX_RECORD_BATCH_SIZE, num_fitting), 1)


def _tokens_workload(inspection: Report, seq_length: int) -> Workload:
    return Workload(
        description=f"Tokens({seq_length})",
        batch_size=_record_batch_size(inspection),
        options={"transform": Tokens(seq_length)},
        options_source=f"transform=tfbridge.Tokens({seq_length})",
    )


def _transform_workload(transform: NamedTransform, key: str) -> Workload:
    recipe = transform.make_recipe(key)
    description = f"{transform.name} on {key!r}"
    if recipe.python_steps:
        description += f", with {len(recipe.python_steps)} step(s) in Python"
    return Workload(
        description=description,
        batch_size=_IMAGE_BATCH_SIZE,
        options={"transform": recipe},
        options_source=f"transform={transform.recipe_source(key)}",
        image_key=key,
        import_line=transform.import_line,
    )


def _imagenet_workload(preprocessing: str, train: bool, key: str) -> Workload:
    mode = "training" if train else "evaluation"
    arguments = f"{preprocessing!r}, train={train}, image_key={key!r}, label_key=None"
    return Workload(
        description=f"{preprocessing} {mode} on {key!r}",
        batch_size=_IMAGE_BATCH_SIZE,
        options={"transform": ImageNet(preprocessing, train=train, image_key=key, label_key=None)},
        options_source=f"transform=tfbridge.ImageNet({arguments})",
        image_key=key,
    )


def _features_workload(inspection: Report) -> Workload:
    """Return a workload that parses every feature of a single dtype, or else reads raw payloads."""
    # Not FixedLen, which one record outside the sample could break.
    specs: dict[str, VarLen | FeatureList] = {}
    for key, summary in inspection["features"].items():
        if len(summary["dtypes"]) == 1:
            specs[key] = VarLen(summary["dtypes"][0])
    for key, summary in inspection["feature_lists"].items():
        if len(summary["dtypes"]) == 1:
            specs[key] = FeatureList(summary["dtypes"][0])

    batch_size = _record_batch_size(inspection)
    if not specs or "other" in inspection["kinds"]:
        return Workload("raw payloads", batch_size, {"features": "raw"}, "features='raw'")
    entries = ", ".join(
        f"{key!r}: tfbridge.{type(spec).__name__}({spec.dtype!r})" for key, spec in specs.items()
    )
    return Workload(
        description=f"{len(specs)} feature(s)",
        batch_size=batch_size,
        options={"features": specs},
        options_source=f"features={{{entries}}}",
    )


def write_synthetic_shard(directory: str) -> list[str]:
    """Write a shard of synthetic JPEGs, and return its path repeated, as a list of shards.

    The images have about the size and the detail of ImageNet's.
    """
    rng = np.random.default_rng(0)
    images = []
    for number in range(_SYNTHETIC_IMAGES):
        is_portrait = number % 4 == 0
        images.append(_make_jpeg(rng, (375, 500) if is_portrait else (500, 375)))

    path = os.path.join(directory, "drawn")
    with RecordWriter(path) as writer:
        for number in range(_SYNTHETIC_RECORDS):
            writer.write({"image/encoded": images[number % _SYNTHETIC_IMAGES]})
    return [path] * _SHARD_REPEATS


def _make_jpeg(rng: np.random.Generator, size: tuple[int, int]) -> bytes:
    layers = []
    for cells, weight in _NOISE_LAYERS:
        noise = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
        layers.append(weight * np.array(noise.resize(size)))
    file = io.BytesIO()
    Image.fromarray(np.array(sum(layers), np.uint8)).save(file, "JPEG", quality=92, subsampling=0)
    return file.getvalue()
