"""`Images` draws as the libraries do, and always the same for a seed.

Both sides transform one small image many times, and only their outputs are compared.
"""

import json
import random
import zlib
from collections import Counter

import numpy as np
import pytest
import timm.data
import torch
import torchvision.transforms as v1
from support import ROOT, encoded, picture, write
from timm.data import auto_augment
from timm.data import transforms as timms
from timm.data.random_erasing import RandomErasing
from torchvision import tv_tensors
from torchvision.transforms import v2
from transforming import MEAN, STD, as_tensor, coordinates, operations_for, ours, stored

from tfbridge import Boxes, Images, TFRecordShards
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.clips.frames import ClipShape

COUNT = 1500
LIMIT = 2.3 * (2 / COUNT) ** 0.5  # Equal distributions pass it once in 20,000 comparisons.
NEAREST = v1.InterpolationMode.NEAREST
PHOTO, PLACES = picture(20, 26), coordinates(60, 90)
PINNED = ROOT / "tests" / "fixtures" / "state-v1" / "images-draws.json"
LATER_PINNED = PINNED.with_name("targets-and-clips-draws.json")


def our_samples(directory, image, transform, count=COUNT):
    path = stored(directory, [encoded(image, "BMP")] * 100)
    recipe = Images(transform, label_key=None)
    assert not recipe.python_steps
    dataset = TFRecordShards([path] * (count // 100), transform=recipe, cache=1 << 26)
    return [image for (image,) in dataset]


def their_samples(image, transform):
    random.seed(0), np.random.seed(1), torch.manual_seed(2)
    return [as_tensor(transform(image)) for _ in range(COUNT)]


def measures(samples):
    """For each sample: its size, its corners, and sums that most changes of pixels would move."""
    rows = []
    for sample in samples:
        image = sample.numpy().astype(float)
        first, last = image[:, 0, 0], image[:, -1, -1]
        edges = [np.abs(np.diff(image, axis=axis)).mean() for axis in (0, 1, 2)]
        halves = image[:, : image.shape[1] // 2].mean(), image[:, :, : image.shape[2] // 2].mean()
        sums = *image.mean((1, 2)), image.std(), (image == 0).mean(), *halves, *edges
        spans = np.abs(last - first)[:2]
        shape = spans.prod(), (spans[0] + 1) / (spans[1] + 1)
        rows.append([*image.shape[1:], *first, *last, *shape, *sums])
    return np.round(rows, 4)


def distance(one, other):
    """Kolmogorov and Smirnov's statistic, for the measure in which it is greatest."""
    gaps = []
    for a, b in zip(np.sort(one, 0).T, np.sort(other, 0).T):
        both = np.concatenate([a, b])
        gaps.append(
            np.abs(
                a.searchsorted(both, "right") / len(a) - b.searchsorted(both, "right") / len(b)
            ).max()
        )
    return max(gaps)


def floats(step):
    return v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD), step])


def timm_policy(text):
    settings = {"translate_const": 9, "img_mean": (124, 116, 104)}
    if text.startswith("rand"):
        return auto_augment.rand_augment_transform(text, settings)
    return auto_augment.auto_augment_transform(text, settings)


def erasing(**options):
    return floats(RandomErasing(device="cpu", **options))


# Each has the image, the transform, and a slightly different one that the test must tell apart.
CASES = {
    "crop": (
        PLACES,
        v1.RandomResizedCrop(30, interpolation=NEAREST),
        v1.RandomResizedCrop(30, (0.2, 1), interpolation=NEAREST),
    ),
    "v2 crop": (
        PLACES,
        v2.RandomResizedCrop(30, (0.3, 0.5), (0.4, 2), NEAREST),
        v2.RandomResizedCrop(30, (0.3, 0.5), (0.8, 2), NEAREST),
    ),
    "crop that often misses": (
        coordinates(14, 90),
        v1.RandomResizedCrop(14, (0.15, 1), interpolation=NEAREST),
        v1.RandomResizedCrop(14, (0.1, 1), interpolation=NEAREST),
    ),
    "timm crop": (
        PLACES,
        timms.RandomResizedCropAndInterpolation(30, interpolation="nearest"),
        timms.RandomResizedCropAndInterpolation(30, (0.08, 0.6), interpolation="nearest"),
    ),
    "timm filter": (
        PHOTO,
        timms.RandomResizedCropAndInterpolation(9, (2, 2), interpolation="random"),
        timms.RandomResizedCropAndInterpolation(9, (2, 2)),
    ),
    "timm ratio": (
        PLACES,
        timms.ResizeKeepRatio(30, 0.3, "nearest", 0.5, (0.6, 1), random_aspect_prob=0.7),
        timms.ResizeKeepRatio(30, 0.3, "nearest", 0.8, (0.6, 1), random_aspect_prob=0.7),
    ),
    "timm crop or pad": (
        PHOTO,
        timms.RandomCropOrPad((24, 22), 9),
        timms.RandomCropOrPad((24, 22), 9, "edge"),
    ),
    "padded crop": (PHOTO, v1.RandomCrop(20, (1, 2, 3, 4)), v1.RandomCrop(20, (2, 1, 4, 3))),
    "v2 padded crop": (PHOTO, v2.RandomCrop(20, (1, 2, 3, 4)), v2.RandomCrop(20, (1, 3, 2, 4))),
    "crop that needs padding": (
        PHOTO,
        v1.RandomCrop(28, 1, True, 0, "reflect"),
        v1.RandomCrop(28, 1, True, 0, "edge"),
    ),
    "v2 crop that needs padding": (
        PHOTO,
        v2.RandomCrop(28, 1, True, 0, "symmetric"),
        v2.RandomCrop(28, 1, True),
    ),
    "flips": (
        PHOTO,
        v1.Compose([v1.RandomHorizontalFlip(0.3), v2.RandomVerticalFlip(0.8)]),
        v1.Compose([v1.RandomHorizontalFlip(0.8), v2.RandomVerticalFlip(0.3)]),
    ),
    "jitter": (PHOTO, v1.ColorJitter(0.9, 0.9, 0.9, 0.2), v1.ColorJitter(0.9, 0.5, 0.9, 0.2)),
    "jitter's order": (
        PHOTO,
        v2.ColorJitter((2, 2), (0.3, 0.3), (3, 3)),
        v2.Compose([v2.ColorJitter((2, 2)), v2.ColorJitter(None, (0.3, 0.3), (3, 3))]),
    ),
    "blur": (PHOTO, v2.GaussianBlur(5), v2.GaussianBlur(5, (0.1, 1.4))),
    "apply and choose": (
        PHOTO,
        v1.RandomApply([v1.RandomChoice([v1.RandomInvert(1), v1.Grayscale(3)], [1, 3])], 0.7),
        v1.RandomApply([v1.RandomChoice([v1.RandomInvert(1), v1.Grayscale(3)])], 0.7),
    ),
    "v2 apply and choose": (
        PHOTO,
        v2.RandomChoice([v2.RandomApply([v2.CenterCrop(9)], 0.2), v2.Resize(12)], [4, 1]),
        v2.RandomChoice([v2.RandomApply([v2.CenterCrop(9)], 0.4), v2.Resize(12)], [4, 1]),
    ),
    "RandAugment": (PHOTO, v1.RandAugment(3, 14), v1.RandAugment(2, 14)),
    "timm RandAugment": (
        PHOTO,
        timm_policy("rand-m9-mstd0.5-inc1"),
        timm_policy("rand-m9-mstd0.5-n3-inc1"),
    ),
    "timm weights": (
        PHOTO,
        timm_policy("rand-m8-n3-p1-mstd101-tweights"),
        timm_policy("rand-m8-n3-p1-tweights"),
    ),
    "timm levels": (
        PHOTO,
        auto_augment.AugmentOp("Brightness", 0.8, 9, {"magnitude_std": 3, "magnitude_max": 12}),
        auto_augment.AugmentOp("Brightness", 0.8, 9, {"magnitude_std": 3}),
    ),
    "timm AutoAugment": (PHOTO, timm_policy("v0-mstd0.5"), timm_policy("original-mstd0.5")),
    "timm 3a": (PHOTO, timm_policy("3a"), timm_policy("rand-m9-t3a")),
    "erasing": (PHOTO, floats(v1.RandomErasing(0.8)), floats(v1.RandomErasing(0.8, (0.02, 0.2)))),
    "erasing's shape": (
        PHOTO,
        floats(v2.RandomErasing(1, (0.2, 0.3), (2, 3), (9, 8, 7))),
        floats(v2.RandomErasing(1, (0.2, 0.3), (0.33, 0.5), (9, 8, 7))),
    ),
    "erasing before normalising": (
        PHOTO,
        v1.Compose([v1.ToTensor(), v1.RandomErasing(value="random"), v1.Normalize(MEAN, STD)]),
        floats(v1.RandomErasing(value="random")),
    ),
    "erasing uint8": (
        PHOTO,
        v2.Compose([v2.ToImage(), v2.RandomErasing(0.7, value=200)]),
        v2.Compose([v2.ToImage(), v2.RandomErasing(0.5, value=200)]),
    ),
    "timm erasing": (
        PHOTO,
        erasing(probability=0.8, max_count=3),
        erasing(probability=0.8, max_count=3, max_area=0.5),
    ),
    "timm noise": (
        PHOTO,
        erasing(probability=1, mode="pixel"),
        erasing(probability=1, mode="rand"),
    ),
    "timm colours": (
        PHOTO,
        erasing(probability=1, mode="rand"),
        erasing(probability=1, mode="const"),
    ),
}


# The same for the steps that came with targets. Their draws are pinned in a fixture of their own.
LATER_CASES = {
    "zoom out": (PLACES, v2.RandomZoomOut(9, (1, 3)), v2.RandomZoomOut(9, (1, 2.4))),
    "scale jitter": (PLACES, v2.ScaleJitter((50, 40)), v2.ScaleJitter((40, 50))),
    "shortest size": (
        PLACES,
        v2.RandomShortestSize([20, 31, 50], 60),
        v2.RandomShortestSize([20, 31, 50], 62),
    ),
    "random resize": (PLACES, v2.RandomResize(10, 14), v2.RandomResize(10, 15)),
    "photometric": (PHOTO, v2.RandomPhotometricDistort(), v2.RandomPhotometricDistort(p=0.3)),
    "permutation": (PHOTO, v2.RandomChannelPermutation(), v2.RandomPhotometricDistort(p=1)),
    "rotation": (PLACES, v1.RandomRotation(30, expand=True), v1.RandomRotation(24, expand=True)),
    "affine": (
        PLACES,
        v2.RandomAffine(20, (0.1, 0.3), (0.7, 1.2), (0, 15, -9, 0)),
        v2.RandomAffine(20, (0.3, 0.1), (0.7, 1.2), (0, 15, -9, 0)),
    ),
}
IOU_BOXES = [(0.1, 0.2, 0.5, 0.9), (0.6, 0.1, 0.9, 0.4)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, *LATER_CASES])
def test_the_distribution_is_the_librarys(tmp_path, name):
    image, transform, other = {**CASES, **LATER_CASES}[name]
    expected = measures(their_samples(image, transform))
    assert distance(measures(our_samples(tmp_path, image, transform)), expected) < LIMIT
    assert distance(measures(our_samples(tmp_path, image, other)), expected) > LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandAugment", {"num_ops": 1, "magnitude": 22, "fill": 77}),
        (
            "TrivialAugmentWide",
            {"num_magnitude_bins": 7, "interpolation": v1.InterpolationMode.BILINEAR},
        ),
        ("AutoAugment", {}),
        ("AutoAugment", {"policy": v1.AutoAugmentPolicy.CIFAR10}),
    ],
)
def test_a_policy_gives_the_librarys_very_images_as_often(tmp_path, library, name, options):
    transform = getattr(library, name)(**options)
    found, expected = (
        Counter(sample.numpy().tobytes() for sample in samples)
        for samples in (
            our_samples(tmp_path, PHOTO, transform, 6 * COUNT),
            their_samples(PHOTO, transform),
        )
    )
    assert sum(expected[image] for image in expected.keys() - found.keys()) <= 1  # A rare one.
    for image, count in found.items():
        assert abs(expected[image] - count / 6) < 5 * (count / 6 + 1) ** 0.5


@pytest.mark.slow
def test_iou_crops_have_the_librarys_distribution(tmp_path):
    record = {"image/encoded": encoded(PLACES, "BMP"), "box": np.float32(IOU_BOXES).ravel()}
    path = write(tmp_path / "f", [record] * COUNT)

    def our_crops(step):
        recipe = Images(step, targets={"boxes": Boxes("box", format="xyxy")})
        return measures(image for image, _ in TFRecordShards(path, transform=recipe))

    pixels = torch.tensor(IOU_BOXES) * torch.tensor(PLACES.size * 2)
    boxes = tv_tensors.BoundingBoxes(pixels, format="XYXY", canvas_size=PLACES.size[::-1])
    expected = measures(their_samples(PLACES, lambda image: v2.RandomIoUCrop()(image, boxes)[0]))
    assert distance(our_crops(v2.RandomIoUCrop()), expected) < LIMIT
    assert distance(our_crops(v2.RandomIoUCrop(sampler_options=[0, 0.5, 1])), expected) > LIMIT


def test_noise_is_normal_and_independent(tmp_path):
    white = v1.Compose(
        [
            v1.ToTensor(),
            v1.Normalize([-99] * 3, [1] * 3),
            v1.RandomErasing(1, (0.8, 0.8), (1, 1), "random"),
        ]
    )
    images = our_samples(tmp_path, picture(100, 100), white, 100)
    noise = torch.stack([image[image < 50].view(3, 89, 89) for image in images]).double()
    quantiles = torch.tensor([0.001, 0.1, 0.5, 0.9, 0.999], dtype=torch.float64)
    assert (noise.quantile(quantiles) - torch.special.ndtri(quantiles)).abs().max() < 0.02
    for axis in range(4):
        assert abs((noise * noise.roll(1, axis)).mean()) < 0.004


def as_first_pinned(rows):
    """Operations without the kinds, filters and columns that came after the fixture."""
    rows = rows[..., : op.FOR_MASKS].copy()
    kinds = rows[..., op.KIND]
    rows[..., op.IS_VERTICAL_FIRST] = 0  # It follows the installed Pillow.
    rows[..., op.FILTER] -= rows[..., op.FILTER] > op.LANCZOS
    rows[np.isin(kinds, (op.WARP, op.TENSOR_WARP)), op.SOURCE : op.SOURCE + 2] = 0
    kinds -= np.searchsorted([op.TRANSPOSE, op.PERMUTE], kinds)
    return rows


def pinned_draws(backend):
    """A digest of the operations that each transform gives for some sizes and seeds."""
    sizes = np.array([[375, 500], [500, 333], [40, 90], [224, 224]] * 25)
    seeds, digests = np.arange(100, dtype=np.uint64) * np.uint64(0x0123456789ABCDEF), {}
    transforms = {name: transform for name, (_, transform, _) in CASES.items()}
    transforms.update(trivial=v2.TrivialAugmentWide(), auto=v1.AutoAugment())
    for name, transform in transforms.items():
        rows = as_first_pinned(operations_for(transform, sizes, seeds, backend, view=1))
        numbers = np.rint(rows[rows[..., op.KIND] != op.END] * 1e3 + 0.123).astype("<i8")
        digests[name] = zlib.crc32(numbers.tobytes())
    return digests


@pytest.mark.parametrize("backend", ["python", "numba"])
def test_draws_are_pinned(backend):
    """Saved states rely on these. Never regenerate the fixture."""
    assert pinned_draws(backend) == json.loads(PINNED.read_text())["operations"]


def later_pinned_draws(backend):
    sizes = np.array([[375, 500], [500, 333], [40, 90], [224, 224]] * 25)
    seeds = np.arange(100, dtype=np.uint64) * np.uint64(0x0123456789ABCDEF)
    operations = {
        name: operations_for(transform, sizes, seeds, backend)
        for name, (_, transform, _) in LATER_CASES.items()
    }
    operations["iou"] = operations_for(v2.RandomIoUCrop(), sizes, seeds, backend, boxes=IOU_BOXES)
    numbers = {"clip starts": ClipShape(4, 3, True).choose(sizes[:, 0], seeds)}
    for name, rows in operations.items():
        rows[..., op.IS_VERTICAL_FIRST] = 0  # It follows the installed Pillow.
        numbers[name] = np.rint(rows[rows[..., op.KIND] != op.END] * 1e3 + 0.123)
    return {name: zlib.crc32(values.astype("<i8").tobytes()) for name, values in numbers.items()}


@pytest.mark.parametrize("backend", ["python", "numba"])
def test_the_draws_for_targets_and_clips_are_pinned(backend):
    """Saved states rely on these. Never regenerate the fixture."""
    assert later_pinned_draws(backend) == json.loads(LATER_PINNED.read_text())


def pinned_images(directory):
    """A digest of what a dataset gives, which takes in its seeds, its views and the noise."""
    path = stored(directory, [encoded(coordinates(40, 50), "PNG")] * 8)
    erase = RandomErasing(1, mode="pixel", device="cpu")
    view = v1.Compose([v1.RandomResizedCrop(9, interpolation=NEAREST), timms.ToTensor(), erase])
    images = torch.stack([image for views in ours(path, [view, view], seed=5) for image in views])
    return zlib.crc32(images.round().to(torch.int16).numpy().tobytes())


def test_a_datasets_images_are_pinned(tmp_path):
    assert pinned_images(tmp_path) == json.loads(PINNED.read_text())["images"]


def test_draws_depend_on_the_seed_the_epoch_the_record_and_the_view_alone(tmp_path):
    path = stored(tmp_path, [encoded(picture(60, 70))] * 12)
    view = timm.data.create_transform(
        16, True, auto_augment="rand-m9", re_prob=0.5, re_mode="pixel"
    )
    recipe = Images([view, view], label_key=None)

    def images(epoch=0, **options):
        dataset = TFRecordShards(path, transform=recipe, **{"batch_size": 3, **options})
        dataset.set_epoch(epoch)
        return {
            image.numpy().tobytes() for (views,) in dataset for batch in views for image in batch
        }

    assert len(first := images()) == 24
    assert images(batch_size=12, shuffle=True, num_threads=1) == images(backend="python") == first
    assert images(rank=0, world_size=2) | images(rank=1, world_size=2) == first
    assert not first & (images(epoch=1) | images(seed=1))
