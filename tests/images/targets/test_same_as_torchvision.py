"""For the same draws, images, masks and boxes are what torchvision's v2 makes of a Pillow image."""

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from scenes import (
    DETECTION,
    EVERYTHING,
    LABELS,
    SEGMENTATION,
    TO_FLOATS,
    WITH_INSTANCES,
    assert_as_torchvision,
    scene,
    shard_of,
)
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

NEAREST, BILINEAR, BICUBIC = map(InterpolationMode, ("nearest", "bilinear", "bicubic"))
NEAREST_EXACT = InterpolationMode.NEAREST_EXACT
FILLS = {Image.Image: (123.7, 117, 104), tv_tensors.Mask: 255}
MASKS_AS_INTEGERS = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    counts = [0, 1, 100, 2, 3, 5, 8, 1, 4, 6, 2, 7]
    records = [scene(number, count) for number, count in enumerate(counts)]
    records += [scene(20, 3, kind="grey", image_format="PNG"), scene(21, 2, size=(150, 200))]
    return shard_of(tmp_path_factory.mktemp("scenes"), records), records


def sanitize(**options):
    return v2.SanitizeBoundingBoxes(**options)


RECIPES = {
    "ssd": [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(FILLS),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        sanitize(),
        v2.Resize((64, 64)),
        *TO_FLOATS,
    ],
    "ssdlite": [v2.RandomIoUCrop(), v2.RandomHorizontalFlip(), v2.PILToTensor()],
    "large scale jitter": [
        v2.ScaleJitter((96, 80), (0.3, 2)),
        v2.RandomCrop(72, pad_if_needed=True, fill=FILLS),
        v2.RandomHorizontalFlip(),
        sanitize(min_size=3),
    ],
    "multiscale": [v2.RandomShortestSize([40, 56, 90], 100), v2.RandomVerticalFlip(), *TO_FLOATS],
    "detr": [
        v2.RandomResize(40, 70, BICUBIC),
        v2.ClampBoundingBoxes(),
        sanitize(),
        v2.ConvertBoundingBoxFormat("CXCYWH"),
    ],
    "resized crop": [v2.RandomResizedCrop((50, 37), interpolation=NEAREST_EXACT), sanitize()],
    "nearest exact": [v2.Resize((70, 101), NEAREST_EXACT)],
    "centre": [v2.CenterCrop((61, 64)), sanitize()],
    "no padding": [v2.Pad(0), sanitize()],
    "outside": [sanitize()],
    "rotation": [v2.RandomRotation(40, BILINEAR, fill=FILLS), sanitize()],
    "right angle": [v2.RandomRotation((90, 90))],
    "affine": [
        v2.Pad(3, 9),
        v2.RandomAffine(20, (0.2, 0.1), (0.7, 1.4), (-9, 9, -5, 5), fill=FILLS, center=(20, 11)),
        v2.RandomHorizontalFlip(),
        v2.RandomRotation(10, fill=7),
        v2.RandomCrop(70, pad_if_needed=True, fill=3),
    ],
}


@pytest.mark.parametrize("backend", ["numba", "python"])
@pytest.mark.parametrize("name", RECIPES)
def test_recipes(scenes, name, backend):
    targets = EVERYTHING
    if any(isinstance(step, v2.SanitizeBoundingBoxes) for step in RECIPES[name]):
        targets = WITH_INSTANCES  # torchvision would take a mask's rows for objects.
    assert_as_torchvision(*scenes, RECIPES[name], targets, backend)


def test_objects_are_dropped_with_their_labels_and_masks(scenes):
    path, records = scenes
    items = assert_as_torchvision(path, records, RECIPES["ssd"], WITH_INSTANCES)
    counts = [len(target["labels"]) for _, target in items]
    assert counts[0] == 0 and items[0][1]["masks"].shape == (0, 64, 64)
    assert 0 < sum(counts) < sum(len(record[LABELS]) for record in records)


@pytest.mark.parametrize("backend", ["numba", "python"])
@pytest.mark.parametrize("kind", ["palette", "grey", "deep"])
@pytest.mark.parametrize("ending", [[], [v2.ToImage(), v2.ToDtype(MASKS_AS_INTEGERS, scale=True)]])
def test_segmentation(tmp_path, kind, ending, backend):
    records = [scene(number, 0, kind=kind) for number in range(8)]
    steps = [
        v2.RandomResize(26, 104),
        v2.RandomHorizontalFlip(),
        v2.RandomCrop(48, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
        *ending,
        v2.ToPureTensor(),
    ]
    items = assert_as_torchvision(
        shard_of(tmp_path, records), records, steps, SEGMENTATION, backend
    )
    assert max(target["mask"].max() for _, target in items) >= (50000 if kind == "deep" else 255)


def test_instance_masks_of_16_bits(tmp_path):
    records = [scene(number, 3, kind="deep") for number in range(4)]
    steps = RECIPES["large scale jitter"]
    assert_as_torchvision(shard_of(tmp_path, records), records, steps, WITH_INSTANCES)


def test_a_fill_that_only_the_masks_new_dtype_holds(scenes):
    cast = v2.ToDtype({tv_tensors.Mask: torch.int64, "others": None})
    steps = [cast, v2.Pad(5, {tv_tensors.Mask: -100, "others": 3})]
    assert_as_torchvision(*scenes, steps, EVERYTHING)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_masks_are_padded_with_their_own_pixels(scenes, mode):
    steps = [v2.Pad(2, 77), v2.Pad((3, 1, 6, 4), padding_mode=mode), v2.RandomCrop(30)]
    assert_as_torchvision(*scenes, steps, SEGMENTATION)


def test_on_a_uint8_tensor_the_image_is_within_a_level(scenes):
    steps = [
        v2.ToImage(),
        v2.RandomZoomOut({tv_tensors.Image: (123, 117, 104), "others": 0}),
        v2.RandomIoUCrop(),
        v2.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 5, BILINEAR, fill=9),
        sanitize(),
    ]
    for backend in "numba", "python":
        assert_as_torchvision(*scenes, steps, WITH_INSTANCES, backend, image_tolerance=1)


def test_nearest_resizing_of_masks_for_many_sizes(tmp_path):
    records = [scene(side, 0, size=(side, 131 - side)) for side in range(1, 131, 3)]
    path = shard_of(tmp_path, records)
    for size in (7, 9), (60, 62), (98, 333), (260, 122):
        for how in BILINEAR, NEAREST_EXACT:
            assert_as_torchvision(path, records, [v2.Resize(size, how)], SEGMENTATION)


def random_step(rng):
    size = tuple(rng.integers(8, 70, 2).tolist())
    fill = {"others": int(rng.integers(256)), tv_tensors.Mask: int(rng.integers(256))}
    steps = [
        v2.Resize(size, (NEAREST, BILINEAR, BICUBIC)[rng.integers(3)]),
        v2.CenterCrop(size),
        v2.RandomCrop(size, None, True, fill),
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(),
        v2.Pad(tuple(rng.integers(0, 30, 4).tolist()), fill),
        v2.RandomZoomOut(fill, (1, 3), 0.9),
        v2.RandomIoUCrop(),
        v2.RandomPhotometricDistort(),
        v2.RandomChannelPermutation(),
        v2.RandomRotation(30, fill=fill),
        v2.ClampBoundingBoxes(),
        sanitize(),
    ]
    return steps[rng.integers(len(steps))]


def test_any_chain_of_steps(tmp_path):
    records = [scene(number, 3) for number in range(3)]
    path = shard_of(tmp_path, records)
    rng = np.random.default_rng(0)
    for _ in range(settings().max_examples):
        steps = [random_step(rng) for _ in range(rng.integers(1, 7))]
        print(steps)
        assert_as_torchvision(path, records, steps, WITH_INSTANCES)


@pytest.mark.parametrize("box_format", ["XYWH", "CXCYWH"])
def test_steps_after_the_boxes_have_another_format(scenes, box_format):
    steps = [
        v2.ConvertBoundingBoxFormat(box_format),
        v2.RandomZoomOut(),
        v2.RandomIoUCrop(),
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(),
        v2.Resize((45, 77)),
        sanitize(),
        v2.RandomRotation(15),
    ]
    assert_as_torchvision(*scenes, steps, DETECTION)


def test_a_labels_getter_says_what_is_dropped(scenes):
    steps = [v2.CenterCrop(25), sanitize(labels_getter=None)]
    items = assert_as_torchvision(*scenes, steps, DETECTION)
    assert len(items[2][1]["boxes"]) < len(items[2][1]["labels"]) == 100
