"""`Images` gives the pixels that the transform itself gives on Pillow."""

import numpy as np
import pytest
import timm.data
import torch
import torchvision.transforms as v1
from hypothesis import settings
from PIL import Image
from support import encoded, jpeg_kinds, picture
from timm.data import auto_augment
from timm.data import transforms as timms
from torchvision.models import ResNet50_Weights, ViT_B_16_Weights
from torchvision.transforms import InterpolationMode, functional, v2
from transforming import (
    MEAN,
    STD,
    as_tensor,
    assert_close,
    opened,
    operations_for,
    ours,
    seeds_of,
    stored,
    theirs,
)

from tfbridge.images import scratch
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.reading.geometry import pass_order
from tfbridge.images.augment.reading.transform import compile_transform

NEAREST, BILINEAR, BICUBIC = map(InterpolationMode, ("nearest", "bilinear", "bicubic"))
SIZES = (1, 1), (1, 9), (9, 1), (2, 3), (7, 8), (33, 17), (64, 64), (40, 231), (350, 3), (300, 257)


def other_formats(image):
    palette, deep = image.quantize(50), np.array(image.convert("L")).astype(np.uint16) * 251
    faded = image.convert("RGBA")
    faded.putalpha(image.convert("L"))
    pngs = image, faded, image.convert("L"), faded.convert("LA"), image.convert("1"), palette
    return [
        *(encoded(png, "PNG") for png in (*pngs, Image.fromarray(deep))),
        encoded(palette, "PNG", transparency=3),
        encoded(palette, "GIF", transparency=3),
        *(encoded(image, name) for name in ("BMP", "WEBP", "TIFF", "PPM")),
        encoded(image, "TIFF", compression="tiff_lzw"),
    ]


@pytest.fixture(scope="module")
def variety(tmp_path_factory):
    """Images of every kind, and of awkward sizes, with their shard."""
    kinds = jpeg_kinds(picture(150, 203))
    images = [*kinds.values(), *other_formats(picture(45, 38))]
    images += [encoded(picture(*size, 1), name) for size in SIZES for name in ("JPEG", "PNG")]
    return images, stored(tmp_path_factory.mktemp("variety"), images)


@pytest.fixture(scope="module")
def photographs(shared_data, tmp_path_factory):
    images = [path.read_bytes() for path in sorted((shared_data / "imagenet/images").iterdir())]
    return images, stored(tmp_path_factory.mktemp("photographs"), images)


@pytest.fixture(params=["variety", "photographs"])
def any_images(request):
    return request.getfixturevalue(request.param)


def fixed_geometry(library):
    return [
        *(library.Resize(37, how) for how in (NEAREST, BILINEAR, BICUBIC)),
        *(library.Resize((21, 90), how) for how in (NEAREST, BILINEAR, BICUBIC)),
        library.Compose([library.Resize(48, BICUBIC), library.CenterCrop(41)]),
        library.Compose([library.Resize(30, NEAREST), library.CenterCrop((9, 30))]),
        library.Compose([library.CenterCrop((31, 36)), library.Resize(20, max_size=22)]),
        library.Compose([library.RandomHorizontalFlip(1), library.Resize((9, 5))]),
        library.Compose([library.Resize((50, 43)), library.Resize((12, 70), BICUBIC)]),
        library.Compose(
            [
                library.Resize((50, 43)),
                library.RandomVerticalFlip(1),
                library.RandomHorizontalFlip(1),
                library.CenterCrop((31, 20)),
            ]
        ),
        library.CenterCrop(12),
        library.Pad((1, 2, 3, 4), (9, 8, 7)),
        *(library.Pad((2, 5), padding_mode=mode) for mode in ("edge", "symmetric")),
        library.Compose([library.Resize((4, 6)), library.Pad(3, padding_mode="reflect")]),
        library.Compose([]) if library is v1 else library.Identity(),
    ]


@pytest.mark.parametrize("backend", ["python", "numba"])
def test_fixed_geometry_is_exact_on_every_kind_of_image(variety, backend):
    images, path = variety
    transforms = [*fixed_geometry(v1), *fixed_geometry(v2)]
    transforms += [timms.CenterCropOrPad((40, 15), 7), timms.CenterCropOrPad(9, 0, "edge")]
    views = ours(path, transforms, backend)
    for number, transform in enumerate(transforms):
        print(transform)
        assert_close([outputs[number] for outputs in views], theirs(images, transform))


def random_step(rng):
    size = tuple(rng.integers(1, 70, 2).tolist())
    steps = [
        v1.Resize(size, (NEAREST, BILINEAR, BICUBIC)[rng.integers(3)]),
        v1.CenterCrop(size),
        v1.RandomHorizontalFlip(1),
        v1.RandomVerticalFlip(1),
        v1.Pad(tuple(rng.integers(0, 4, 4).tolist()), 50, rng.choice(["constant", "edge"])),
        v1.RandomAdjustSharpness(1.6, 1),
    ]
    return steps[rng.choice(len(steps), p=[0.3, 0.3, 0.15, 0.1, 0.1, 0.05])]


def test_any_chain_of_geometry_folds_to_the_same_pixels(tmp_path):
    rng, kinds = np.random.default_rng(0), jpeg_kinds(picture(130, 171))
    images = [kinds["4:2:0"], kinds["restart markers"], encoded(picture(300, 260), quality=98)]
    path = stored(tmp_path, images := [*images, encoded(picture(5, 11), "PNG")])
    for _ in range(settings().max_examples):
        transform = v1.Compose([random_step(rng) for _ in range(rng.integers(1, 6))])
        print(transform)
        assert_close(ours(path, transform), theirs(images, transform))


@pytest.mark.slow
def test_evaluation_transforms_are_exact(any_images):
    images, path = any_images
    transforms = [
        ResNet50_Weights.DEFAULT.transforms(),
        ViT_B_16_Weights.IMAGENET1K_SWAG_LINEAR_V1.transforms(),
        timm.data.create_transform(160, interpolation="bicubic", crop_pct=0.95),
        timm.data.create_transform(96, crop_mode="squash", use_prefetcher=True),
        v2.Compose(
            [v2.Resize(64), v2.CenterCrop(64), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
        ),
    ]
    views = ours(path, transforms)
    for number, transform in enumerate(transforms):
        assert_close([outputs[number] for outputs in views], theirs(images, transform))


@pytest.mark.parametrize("options", [{"crop_mode": "border"}, {"input_size": (3, 40, 72)}])
def test_timms_ways_of_keeping_the_ratio_are_exact(tmp_path, options):
    images = [encoded(picture(*size)) for size in [(90, 120), (121, 77), (20, 33), (64, 64)]]
    transform = timm.data.create_transform(**{"input_size": 48, **options})
    assert_close(ours(stored(tmp_path, images), transform), theirs(images, transform))


def drawn_for(path, images, transform):
    """Each image's operations in a dataset's first epoch."""
    sizes = [opened(image).size[::-1] for image in images]
    return operations_for(transform, sizes, seeds_of(path)).astype(int)


@pytest.mark.slow
@pytest.mark.parametrize("how", [NEAREST, BILINEAR, BICUBIC])
def test_with_the_same_draws_crop_resize_and_flip_equal_pillows(any_images, how):
    images, path = any_images
    after = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
    transform = v1.Compose(
        [v1.RandomResizedCrop(224, interpolation=how), v1.RandomHorizontalFlip()]
    )
    expected, rows = [], drawn_for(path, images, transform)[:, 0]
    for data, row in zip(images, rows):
        # A crop that already has the size is a window, with nothing resized.
        is_window = (row[op.BOX : op.BOX + 2] == row[op.RESIZED : op.RESIZED + 2]).all()
        box = [*row[op.WINDOW_START :][:2], 224, 224] if is_window else row[op.BOX_START :][:4]
        image = functional.resized_crop(opened(data), *map(int, box), [224, 224], how)
        expected.append(functional.hflip(image) if row[op.FLIP + 1] else image)
    assert 0 < rows[:, op.FLIP + 1].sum() < len(rows)
    assert_close(ours(path, transform), list(map(as_tensor, expected)))
    assert_close(ours(path, v1.Compose([transform, after])), list(map(after, expected)))


def test_images_larger_than_a_threads_memory(variety, monkeypatch):
    transform = v1.Compose([v1.RandomResizedCrop(30), v1.ColorJitter(0.3)])
    expected = ours(variety[1], transform)
    monkeypatch.setattr(scratch, "_SCRATCH_BYTES", 100)
    assert_close(ours(variety[1], transform), expected)


def test_passes_come_in_the_order_of_the_installed_pillow(tmp_path):
    images = [encoded(picture(*size), "PNG") for size in [(400, 3), (400, 60), (60, 400), (90, 50)]]
    transform = v1.Resize((20, 14), BICUBIC)
    assert_close(ours(stored(tmp_path, images), transform), theirs(images, transform))
    versions = "10.1.0", "12.1.1", "12.2.0", "12.3.0", "13.0.0.dev0"
    assert list(map(pass_order, versions)) == [0, 0, 1, 1, 2]


def test_v2_on_uint8_tensors_gets_torchs_own_resize(any_images):
    images, path = any_images
    steps = [v2.Resize((57, 71), how, antialias=True) for how in (BILINEAR, BICUBIC)]
    steps += [v2.Resize((57, 71), how) for how in (NEAREST, InterpolationMode.NEAREST_EXACT)]
    steps += [v2.Compose([v2.Resize(40, antialias=True), v2.CenterCrop(32)])]
    transforms = [v2.Compose([v2.ToImage(), step]) for step in steps]
    transforms = [step for step in transforms if not compile_transform(step).python_steps]
    assert len(transforms) >= 2  # The others go through floats on some processors.
    views = ours(path, transforms)
    for number, transform in enumerate(transforms):
        assert_close([outputs[number] for outputs in views], theirs(images, transform))


def fixed_colour(library):
    jitter = library.ColorJitter
    return [
        *(jitter(**{name: (f, f)}) for name in ("brightness", "contrast") for f in (0, 0.37, 1.83)),
        *(jitter(saturation=(factor, factor)) for factor in (0, 0.61, 1.9)),
        *(jitter(hue=(turn, turn)) for turn in (-0.5, -0.07, 0.003, 0.31)),
        library.Grayscale(3),
        library.Grayscale(),
        library.RandomGrayscale(1),
        library.RandomInvert(1),
        *(library.RandomSolarize(threshold, 1) for threshold in (0, 99.5, 128, 255)),
        *(library.RandomPosterize(bits, 1) for bits in (1, 5, 8)),
        library.RandomAutocontrast(1),
        library.RandomEqualize(1),
        *(library.RandomAdjustSharpness(factor, 1) for factor in (0, 0.43, 1.77)),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("on_tensors", [False, True])
def test_pixel_operations_are_exact_on_pillow_and_within_a_level_on_tensors(
    variety, library, on_tensors
):
    images, path = variety
    before = [library.PILToTensor()] * on_tensors
    transforms = [library.Compose([*before, step]) for step in fixed_colour(library)]
    views = ours(path, transforms)
    for number, transform in enumerate(transforms):
        print(transform)
        assert_close(
            [outputs[number] for outputs in views], theirs(images, transform), int(on_tensors)
        )


def test_pixel_operations_on_photographs(photographs):
    images, path = photographs
    small = v1.Compose([v1.Resize(64), v1.CenterCrop(61)])
    steps, resized = fixed_colour(v1), [small(opened(data)) for data in images]
    views = ours(path, [v1.Compose([small, step]) for step in steps])
    for number, step in enumerate(steps):
        assert_close(
            [outputs[number] for outputs in views], [as_tensor(step(image)) for image in resized]
        )


@pytest.mark.slow
@pytest.mark.parametrize("turn", [-0.21, 0.1])
def test_the_hue_of_every_colour_is_pillows(tmp_path, turn):
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[..., :3]
    images, transform = [encoded(Image.fromarray(colours), "BMP")], v1.ColorJitter(hue=(turn, turn))
    assert torch.equal(ours(stored(tmp_path, images), transform)[0], theirs(images, transform)[0])


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize(("size", "sigma"), [(3, 0.1), (9, 1.3), ((5, 23), 2.0), (1, 1.0)])
def test_gaussian_blur_is_within_a_level(variety, library, size, sigma):
    images, path = variety
    transform = library.Compose([library.Resize((12, 43)), library.GaussianBlur(size, sigma)])
    assert_close(ours(path, transform), theirs(images, transform), 1, share=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(auto_augment.NAME_TO_OP.keys() - {"GaussianBlurRand"}))
def test_each_of_timms_operations_is_exact_with_one_sign_or_the_other(variety, monkeypatch, name):
    images, path = variety
    choices = [
        (level, {"translate_const": 9, "img_mean": (124, 116, 104), "interpolation": how})
        for level, how in [(0, 3), (3.3, 0), (7.7, 2), (9.1, 3), (10, 3), (10, 0)]
    ]
    steps = [auto_augment.AugmentOp(name, 1, *choice) for choice in choices]
    views = ours(path, steps)
    for number, step in enumerate(steps):
        signed = []
        for sign in -1, 1:
            monkeypatch.setattr(
                auto_augment, "_randomly_negate", lambda value, sign=sign: value * sign
            )
            signed.append(theirs(images, step))
        for row, (outputs, *either) in enumerate(zip(views, *signed)):
            assert any(torch.equal(outputs[number], other) for other in either), (
                choices[number],
                row,
            )


def policies():
    small = v1.RandomResizedCrop((45, 52))
    timms_own = "rand-m9-mstd0.5-inc1", "rand-m7-n3-mstd101-t3aw", "original", "3a"
    on_pillow = [
        v1.TrivialAugmentWide(interpolation=BICUBIC, fill=(1, 2, 3)),
        v2.RandAugment(3, 20),
        v1.AutoAugment(interpolation=BILINEAR),
        v2.ColorJitter(0.4, 0.4, 0.2, 0.1),
        v1.RandomCrop(50, 4, True, padding_mode="edge"),
        v1.Compose([v1.PILToTensor(), v1.RandomErasing(1, value=(9, 8, 7))]),
    ]
    return [
        *(v1.Compose([small, step]) for step in on_pillow),
        *(
            timm.data.create_transform(
                48,
                True,
                auto_augment=name,
                interpolation="random",
                re_prob=0.5,
                re_mode=mode,
                re_count=2,
            )
            for name, mode in zip(timms_own, ("pixel", "rand", "const", "pixel"))
        ),
        timm.data.create_transform(48, True, train_crop_mode="rrc", vflip=0.5, grayscale_prob=0.3),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_kernels_equal_pillow_under_random_policies(any_images, channels_last):
    _, path = any_images
    made = [
        ours(path, policies(), backend, seed=int(channels_last), channels_last=channels_last)
        for backend in ("numba", "python")
    ]
    for views in zip(*made):
        assert_close(*views)


@pytest.mark.parametrize("how", [NEAREST, BILINEAR])
@pytest.mark.parametrize("fill", [None, (200, 0, 90)])
def test_policies_on_tensors_are_within_a_level_of_torchvisions(tmp_path, how, fill):
    path = stored(tmp_path, [encoded(picture(37, 50, n), "PNG") for n in range(20)] * 10)
    steps = [
        v2.TrivialAugmentWide(interpolation=how, fill=fill),
        v2.RandAugment(1, 9, 31, how, fill),
    ]
    transforms = [v2.Compose([v2.ToImage(), step]) for step in steps]
    for views in zip(ours(path, transforms), ours(path, transforms, "python")):
        assert_close(*views, 1)
