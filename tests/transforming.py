"""Running `Images`, and the same transform on Pillow, for tests."""

import io
from unittest import mock

import numpy as np
import torch
from PIL import Image
from support import write
from torchvision.transforms import functional

from tfbridge import Images, TFRecordShards
from tfbridge.backends.selection import Backend
from tfbridge.images.augment.augmenter import Augmenter
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.draws import Annotations, Program
from tfbridge.images.augment.protocols import load_augment_kernels
from tfbridge.images.augment.reading.target_state import TargetKind
from tfbridge.images.augment.reading.transform import compile_transform

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def stored(directory, images):
    """A new shard of these encoded images."""
    path = directory / f"images-{len(list(directory.iterdir()))}"
    return write(path, ({"image/encoded": image} for image in images))


def ours(path, transform, backend="numba", seed=0, **options):
    """What `Images` makes of each image, by kernels alone."""
    recipe = Images(transform, label_key=None, **options)
    assert recipe.python_steps == []
    return [
        image for (image,) in TFRecordShards(path, transform=recipe, backend=backend, seed=seed)
    ]


def opened(data):
    image = Image.open(io.BytesIO(data))
    if image.mode.startswith("I"):  # Pillow would clip its 16 bits.
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def as_tensor(image):
    if isinstance(image, Image.Image):
        return functional.pil_to_tensor(image)
    return image.as_subclass(torch.Tensor)


def theirs(images, transform):
    return [as_tensor(transform(opened(data))) for data in images]


def assert_close(found, expected, tolerance=0, share=1.0):
    """No value is further off than `tolerance`, and at most `share` of them differ at all."""
    assert len(found) == len(expected) > 0
    differing = total = 0
    for number, (one, other) in enumerate(zip(found, expected)):
        assert (one.shape, one.dtype) == (other.shape, other.dtype), number
        gaps = (one.double() - other.double()).abs()
        assert gaps.max() <= tolerance, (number, gaps.max(), (gaps > 0).double().mean())
        differing, total = differing + (gaps > 0).sum(), total + gaps.numel()
    assert differing <= share * total


def coordinates(height, width):
    """An image whose red is each pixel's row, and whose green is its column, counted from 1."""
    y, x = np.mgrid[1 : height + 1, 1 : width + 1]
    return Image.fromarray(np.dstack([y, x, y * 0 + 255]).astype(np.uint8))


def seeds_of(path, **options):
    """The seed of each record in a dataset's first epoch."""
    seeds = []
    new_draws = Augmenter.new_draws

    def note_seeds(augmenter, chunk_seeds, annotations=None):
        seeds.extend(chunk_seeds)
        return new_draws(augmenter, chunk_seeds, annotations)

    recipe = Images(torch.nn.Identity(), label_key=None)
    with mock.patch.object(Augmenter, "new_draws", note_seeds):
        list(TFRecordShards(path, transform=recipe, num_threads=1, **options))
    return np.array(seeds)


def operations_for(transform, sizes, seeds, backend="python", view=0, boxes=None):
    """Each image's operations as they are drawn, before any is moved. `boxes` are fractions."""
    annotations = Annotations.none(len(sizes))
    kinds = {}
    if boxes is not None:
        kinds = {"boxes": TargetKind.BOXES}
        all_boxes = np.tile(np.array(boxes, np.float32), (len(sizes), 1))
        bounds = np.arange(len(sizes) + 1) * len(boxes)
        annotations = annotations._replace(box_bounds=bounds, boxes=all_boxes, are_fractions=True)
    compiled = compile_transform(transform, targets=kinds)
    assert not compiled.python_steps
    program = Program.of(compiled.code)
    rows = np.zeros((len(sizes), program.max_operations, op.COLUMNS))
    out = rows, annotations.boxes.copy(), np.empty(len(annotations.boxes), bool)
    draw = load_augment_kernels(Backend(backend), []).draw
    assert draw(program[0], view, np.array(sizes), seeds, 2**30, tuple(annotations), out) == -1
    return rows
