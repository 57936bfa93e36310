"""Scenes with boxes and masks for tests, and torchvision's result for the draws of `Images`."""

import contextlib
import io
import itertools
from collections import deque
from unittest import mock

import numpy as np
import torch
from PIL import Image
from support import encoded, picture, write
from torchvision import tv_tensors
from torchvision.transforms import v2
from transforming import as_tensor, opened, seeds_of

from tfbridge import Boxes, Images, Masks, TFRecordShards
from tfbridge.images.augment.drawing import sampling

BOXES = "image/object/bbox"
LABELS = "image/object/class/label"
INSTANCES = "image/object/mask"
CLASSES = "image/segmentation/class/encoded"
SIDES = [f"{BOXES}/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
DETECTION = {"boxes": Boxes(BOXES), "labels": LABELS}
WITH_INSTANCES = {**DETECTION, "masks": Masks(INSTANCES, instances=True)}
SEGMENTATION = {"mask": Masks(CLASSES)}
EVERYTHING = {**WITH_INSTANCES, **SEGMENTATION}
TO_FLOATS = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, scale=True),
    v2.Normalize([0.4] * 3, [0.2] * 3),
]


def mask_file(values, kind="palette"):
    """A PNG of these values. Its palette has colours that are unlike their indexes."""
    if kind == "deep":
        return encoded(Image.fromarray(values.astype(np.uint16)), "PNG")
    image = Image.fromarray(values.astype(np.uint8))
    if kind == "palette":
        num_colours = int(values.max(initial=0)) + 1
        image.putpalette(np.random.default_rng(0).bytes(3 * num_colours))
    return encoded(image, "PNG")


def scene(number, num_objects, size=None, kind="palette", image_format="JPEG"):
    """A record as the Object Detection API has it. Its masks are noise, so that any shift shows."""
    rng = np.random.default_rng(number)
    height, width = size or rng.integers(30, 90, 2).tolist()
    # Some boxes reach past the image, and some are tiny.
    centres = rng.uniform(0, 1, (num_objects, 2))
    halves = rng.uniform(0, 0.65, (num_objects, 2)) ** 2
    corners = np.hstack([centres - halves, centres + halves]).clip(-0.01, 1.01).astype(np.float32)
    classes = rng.integers(0, 60000 if kind == "deep" else 21, (height, width))
    return {
        "image/encoded": encoded(picture(height, width, number), image_format),
        "id": number,
        **dict(zip(SIDES, corners.T.copy())),
        LABELS: rng.integers(1, 81, num_objects),
        INSTANCES: [mask_file(rng.integers(0, 2, (height, width)), kind) for _ in corners],
        CLASSES: mask_file(classes, kind),
    }


def shard_of(directory, records):
    """A new shard of these records, which leaves out the keys of empty lists."""
    path = directory / f"scenes-{len(list(directory.iterdir()))}"
    trimmed = [
        {key: value for key, value in record.items() if np.ndim(value) == 0 or len(value)}
        for record in records
    ]
    return write(path, trimmed)


def loaded(path, transform, targets, python_steps=0, **options):
    """The items that `Images` gives, with so many steps left to Python."""
    recipe = Images(transform, targets=targets)
    assert len(recipe.python_steps) == python_steps
    return list(TFRecordShards(path, transform=recipe, **options))


def _mask_tensor(file):
    values = np.array(Image.open(io.BytesIO(file)))
    return torch.from_numpy(values if values.dtype == np.uint8 else values.astype(np.int32))


def torchvisions_input(record, names):
    """The Pillow image and the targets of a record, as a torchvision dataset would give them."""
    image = opened(record["image/encoded"])
    size = image.height, image.width
    corners = torch.tensor(np.stack([record[key] for key in SIDES], 1))
    instances = [_mask_tensor(file) for file in record[INSTANCES]]
    no_instances = torch.zeros(0, *size, dtype=torch.uint8)
    target = {
        "boxes": tv_tensors.BoundingBoxes(
            corners * torch.tensor(image.size * 2), format="XYXY", canvas_size=size
        ),
        "labels": torch.tensor(record[LABELS]),
        "masks": tv_tensors.Mask(torch.stack(instances) if instances else no_instances),
        "mask": tv_tensors.Mask(_mask_tensor(record[CLASSES])),
    }
    return image, {name: target[name] for name in names}


class Stream:
    """The random numbers that `Images` has for one record, offered as torch's functions."""

    def __init__(self, seed):
        self._state = np.array([seed, 0, 0], np.uint64)
        self.waiting = deque()

    def next(self):
        return self.waiting.popleft() if self.waiting else sampling.random(self._state)

    def rand(self, size):
        numbers = [int(self.next() * 2**24) / 2**24 for _ in range(size or 1)]
        return torch.tensor(numbers).view(size)

    def randint(self, *bounds, size=None, low=0, high=None):
        if size is None:
            *bounds, size = bounds
        if bounds:
            low, high = (0, *bounds)[-2:]
        return torch.full(size, low + int(self.next() * (high - low)))

    def randperm(self, count):
        orders = list(itertools.permutations(range(count)))
        return torch.tensor(orders[int(self.next() * len(orders))])

    @contextlib.contextmanager
    def patched(self):
        def uniform(tensor, low, high):
            low = float(low)
            return tensor.fill_(low if low == high else low + (float(high) - low) * self.next())

        functions = {name: getattr(self, name) for name in ("rand", "randint", "randperm")}
        patched_method = mock.patch.object(torch.Tensor, "uniform_", uniform)
        with mock.patch.multiple(torch, **functions), patched_method:
            yield

    def reorder_for_photometric_distortion(self, probability):
        """torchvision draws all amounts before it draws whether the contrast comes first."""

        def one_change():
            chance = self.next()
            return [chance, self.next()] if chance < probability else [chance]

        brightness = one_change()
        order = self.next()
        changes = [one_change() for _ in range(3)]
        if order >= 0.5:
            changes.insert(0, changes.pop())
        self.waiting.extend([*brightness, *itertools.chain(*changes), order])

    def reorder_for_crop(self, step, size):
        """torchvision draws no offset on an axis that leaves no choice."""
        left, right, top, bottom = step.padding or [0] * 4
        padded = size[0] + top + bottom, size[1] + left + right
        numbers = [self.next(), self.next()]
        self.waiting.extend(n for n, a, b in zip(numbers, padded, step.size) if a != b)


def with_draws_of(seed, steps, *inputs):
    """What torchvision's steps give where its random numbers are those of `Images`."""
    stream = Stream(seed)
    for step in steps:
        if isinstance(step, v2.RandomPhotometricDistort):
            stream.reorder_for_photometric_distortion(step.p)
        if isinstance(step, v2.RandomCrop):
            stream.reorder_for_crop(step, v2.functional.get_size(inputs[0]))
        if isinstance(step, v2.RandomIoUCrop) and not len(inputs[1]["boxes"]):
            continue  # It would draw until it chose to leave the image alone.
        with stream.patched():
            result = step(*inputs)
        inputs = result if len(inputs) > 1 else (result,)
    return inputs


def assert_same_item(found, expected, image_tolerance=0):
    (image, target), (expected_image, expected_target) = found, expected
    assert type(image) is torch.Tensor
    torch.testing.assert_close(image, as_tensor(expected_image), atol=image_tolerance, rtol=0)
    assert list(target) == list(expected_target)
    for name, value in target.items():
        assert type(value) is torch.Tensor
        wanted = expected_target[name].as_subclass(torch.Tensor)
        torch.testing.assert_close(value, wanted, atol=0.01 * (name == "boxes"), rtol=0)


def assert_as_torchvision(path, records, steps, targets, backend="numba", image_tolerance=0):
    """Return the items, after checking each against torchvision's for the same draws."""
    items = loaded(path, v2.Compose(steps), targets, backend=backend)
    assert len(items) == len(records)
    for item, record, seed in zip(items, records, seeds_of(path)):
        expected = with_draws_of(seed, steps, *torchvisions_input(record, targets))
        assert_same_item(item, expected, image_tolerance)
    return items
