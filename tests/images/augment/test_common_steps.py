"""Rotations, Lanczos, EXIF, subclasses and the like stay in the kernels, with the same pixels."""

import pickle

import numpy as np
import pytest
import torchvision.transforms as v1
from PIL import Image, ImageOps
from scenes import with_draws_of
from support import encoded, jpeg_kinds, picture
from torchvision.transforms import InterpolationMode, v2
from transforming import as_tensor, assert_close, opened, ours, seeds_of, stored, theirs

from tfbridge import Images, TFRecordShards
from tfbridge.backends.selection import Backend
from tfbridge.images.augment.augmenter import Augmenter
from tfbridge.images.augment.draws import Annotations
from tfbridge.images.augment.outputs import ImageOutput
from tfbridge.images.augment.reading.transform import compile_transform

NEAREST, BILINEAR, BICUBIC, LANCZOS = map(
    InterpolationMode, ("nearest", "bilinear", "bicubic", "lanczos")
)
SIZES = (1, 1), (2, 9), (33, 17), (64, 64), (40, 131), (150, 207)
ORIENTATION = 0x0112


@pytest.fixture(scope="module")
def variety(tmp_path_factory):
    images = [encoded(picture(*size, 1), name) for size in SIZES for name in ("JPEG", "PNG")]
    images += jpeg_kinds(picture(90, 71)).values()
    return images, stored(tmp_path_factory.mktemp("variety"), images)


def assert_same_for_the_same_draws(variety, steps, backend, tolerance=0):
    images, path = variety
    expected = [
        as_tensor(*with_draws_of(seed, steps, opened(data)))
        for data, seed in zip(images, seeds_of(path))
    ]
    assert_close(ours(path, v2.Compose(steps), backend), expected, tolerance)


@pytest.mark.parametrize("backend", ["numba", "python"])
@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("how", [NEAREST, BILINEAR, BICUBIC])
def test_rotations_and_affine_warps_are_pillows(variety, library, how, backend):
    steps = [
        library.RandomRotation(180, how),
        library.RandomRotation(70, how, expand=True, fill=(9, 80, 200)),
        library.RandomRotation(70, how, expand=True, center=(5, 12)),
        *(library.RandomRotation((a, a), how, e) for a in (0, 90, 180, -90) for e in (False, True)),
        library.RandomAffine(30, (0.2, 0.3), (0.5, 2), (-20, 20, -9, 9), how, 77),
        library.RandomAffine(0, (0.2, 0), (0.7, 1.3), interpolation=how),
        library.RandomAffine(10, shear=12, interpolation=how, center=(3, 30)),
    ]
    for step in steps:
        print(step)
        assert_same_for_the_same_draws(variety, [step], backend)


@pytest.mark.parametrize("how", [NEAREST, BILINEAR])
def test_on_tensors_they_are_within_a_level(variety, how):
    for step in v2.RandomRotation(60, how), v2.RandomAffine(30, (0.2, 0.3), (0.5, 2), 9, how, 77):
        assert_same_for_the_same_draws(variety, [v2.ToImage(), step], "numba", 1)


@pytest.mark.parametrize("backend", ["numba", "python"])
def test_lanczos_is_pillows(variety, backend):
    for steps in (
        [v1.Resize((21, 90), LANCZOS)],
        [v2.Resize(37, LANCZOS), v2.CenterCrop(20)],
        [v1.RandomResizedCrop(50, interpolation=LANCZOS), v1.RandomHorizontalFlip()],
    ):
        assert_same_for_the_same_draws(variety, steps, backend)


def turned(orientation, file_format):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return encoded(picture(70, 101, orientation), file_format, exif=exif.tobytes())


@pytest.mark.parametrize("options", [{}, {"backend": "python"}, {"cache": 1 << 26}])
@pytest.mark.parametrize("first", [ImageOps.exif_transpose, v1.Lambda(ImageOps.exif_transpose)])
def test_every_orientation_is_undone(tmp_path, first, options):
    images = [turned(number, name) for number in range(10) for name in ("JPEG", "PNG", "WEBP")]
    images.append(encoded(picture(70, 101)))
    path = stored(tmp_path, images)
    for rest in [], [v1.CenterCrop((31, 40)), v1.RandomHorizontalFlip(1)], [v1.Resize(20)]:
        transform = v1.Compose([first, *rest])
        recipe = Images(transform, label_key=None)
        assert recipe.python_steps == []
        found = [image for (image,) in TFRecordShards(path, transform=recipe, **options)]
        assert_close(found, theirs(images, transform))


@pytest.mark.filterwarnings("ignore:Images runs")
def test_an_upright_image_is_not_turned_again_in_python(tmp_path):
    images = [turned(6, "JPEG")]
    transform = v1.Compose([ImageOps.exif_transpose, ImageOps.exif_transpose])
    recipe = Images(transform, label_key=None)
    assert len(recipe.python_steps) == 1
    ((found,),) = TFRecordShards(stored(tmp_path, images), transform=recipe)
    assert_close([found], theirs(images, transform))


def area_decoded(steps, orientation=0):
    view = ImageOutput(compile_transform(v2.Compose(steps)), False, None, False)
    annotations = Annotations.none(1)._replace(orientations=np.array([orientation]))
    draws = Augmenter(Backend("python"), [view.program]).new_draws(np.zeros(1, "u8"), annotations)
    return draws.draw_one(0, (400, 600)).tolist()


def test_only_what_a_late_crop_keeps_is_decoded():
    crop = v2.CenterCrop((100, 200))
    colours = v2.ColorJitter(brightness=0.4, saturation=0.4, hue=0.1)
    assert area_decoded([colours, v2.Pad(50), crop]) == [150, 200, 250, 400]
    assert area_decoded([ImageOps.exif_transpose, crop], orientation=6) == [100, 250, 300, 350]
    # The contrast depends on the mean of the whole image.
    assert area_decoded([v2.ColorJitter(contrast=0.4), crop]) == [0, 0, 400, 600]


class OccasionalBlur(v1.RandomApply):
    """A subclass as DINOv2 has one."""

    def __init__(self, *, p, radius):
        super().__init__([v1.GaussianBlur(9, radius)], p)
        self.radius = radius


class Thumbnail(v2.Resize):
    SIDE = 12

    def __init__(self):
        super().__init__((self.SIDE, self.SIDE), antialias=True)

    def describe(self):
        return "small"


class Preset(v2.Compose):
    def __init__(self):
        super().__init__([Thumbnail(), OccasionalBlur(p=0.5, radius=(0.1, 2))])


class Inverting:
    def __call__(self, image):
        return ImageOps.invert(super().__call__(image))


def test_a_subclass_that_changes_no_behaviour_is_its_base_class(variety):
    _, path = variety
    stock = [v2.Resize((12, 12)), v1.RandomApply([v1.GaussianBlur(9, (0.1, 2))], 0.5)]
    assert_close(ours(path, Preset()), ours(path, v2.Compose(stock)))
    assert pickle.loads(pickle.dumps(Images(Preset()))).python_steps == []


def test_a_mixin_that_changes_it_runs_in_python():
    with pytest.warns(UserWarning, match="a subclass with its own __call__"):
        Images(type("Inverted", (Inverting, Thumbnail), {})())


def convert_to_rgb(photo):
    """As CLIP's transform has it."""
    return photo.convert("RGB")


def test_a_function_that_only_converts_to_rgb(variety):
    images, path = variety
    for function in convert_to_rgb, lambda image: image.convert("RGB"):
        transform = v1.Compose([v1.Resize((9, 9)), v1.Grayscale(), function, v1.ToTensor()])
        assert_close(ours(path, transform), theirs(images, transform))
    with pytest.warns(UserWarning, match="no kernel"):
        Images(lambda image: image.convert("L"))


class MultiCrop:
    def __init__(self):
        self.large = v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor()])
        self.small = [v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])] * 2

    def __call__(self, image):
        return [transform(image) for transform in (self.large, *self.small)]


def test_the_warning_for_a_multi_crop_class_shows_a_list_that_works(variety):
    step = MultiCrop()
    with pytest.warns(UserWarning, match="a transform for each crop") as caught:
        Images(step)
    source = str(caught[0].message).partition("such as ")[2].partition(", and repeat")[0]
    views = ours(variety[1], eval(source))[0]
    assert [view.shape for view in views] == [view.shape for view in step(picture(30, 30))]
