"""Running `Images`, and the same transform on Pillow, for tests."""

import io

import numpy as np
import torch
from PIL import Image
from support import write
from torchvision.transforms import functional

from tfbridge import Images, TFRecordShards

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
