"""What `Images` does not know, it leaves to the user's own code, and says so."""

import pickle
import random
import warnings

import pytest
import timm.data
import torch
import torchvision.transforms as v1
from PIL import ImageOps
from support import encoded, picture, run_code
from timm.data import auto_augment
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2
from transforming import MEAN, STD, assert_close, ours, stored, theirs

from tfbridge import CorruptRecordError, FeatureError, Images, TFRecordShards
from tfbridge.images.augment.transform_recipe import views_of

IMAGES = [encoded(picture(50 + n, 70 - n, n)) for n in range(4)]
SMALL = v1.Resize((20, 24))
SIDE_OF_9 = property(lambda _: (9, 9), lambda *_: None)
pytestmark = pytest.mark.filterwarnings("ignore:Images runs")


class Darker(v1.CenterCrop):
    def forward(self, image):
        return super().forward(image).point(lambda level: level // 2)


def with_attribute(step, name, value):
    setattr(step, name, value)
    return step


def hooked(step):
    step.register_forward_hook(lambda _, __, image: image.rotate(180))
    return step


def rotate(image):
    return image.rotate(180)


# The known steps, the first unknown one, and the reason that is given.
UNKNOWN = [
    ([], rotate, "rotate .*no kernel"),
    ([SMALL], v1.Lambda(rotate), "Lambda .*no kernel"),
    ([SMALL], Darker(9), "Darker .*a subclass with its own forward"),
    ([SMALL], type("Crop", (v1.CenterCrop,), {"size": SIDE_OF_9})(7), "Crop .*its own size"),
    ([], v1.Resize((9, 9), v1.InterpolationMode.HAMMING), "its interpolation"),
    ([SMALL], with_attribute(v2.Pad(2, {"others": 5}), "fill", {"others": 6}), "its fill"),
    ([SMALL], ImageOps.exif_transpose, "not the first step"),
    ([SMALL, v2.ToImage()], v2.RandomRotation((90, 90), expand=True), "expands a tensor"),
    ([SMALL], v1.Pad(-2), "-2"),
    ([SMALL], with_attribute(v1.CenterCrop(9), "rounding", "up"), "the option rounding"),
    ([SMALL], with_attribute(v1.CenterCrop(9), "forward", rotate), "methods of its own"),
    ([SMALL], hooked(v2.Compose([v2.CenterCrop(9)])), "Compose .*no kernel"),
    ([SMALL], hooked(v1.CenterCrop(9)), "hooks"),
    ([SMALL], v1.RandomApply([SMALL, rotate], 1), "RandomApply .*of the function in it"),
    ([SMALL], v1.RandomChoice([v1.PILToTensor()]), "only sometimes"),
    (
        [SMALL],
        with_attribute(auto_augment.AugmentOp("Invert", 1), "aug_fn", lambda i, **_: i),
        "not timm's",
    ),
    ([v1.ToTensor()], v1.Resize((9, 9), antialias=True), "in another way"),
    ([v1.PILToTensor()], v1.Resize((9, 9), antialias=True), "in another way"),
    ([v2.ToImage()], v2.Resize((9, 9), antialias=False), "in another way"),
    ([SMALL, v1.ToTensor()], v1.ColorJitter((0.5, 0.5)), "after the conversion to floats"),
    ([SMALL, v1.ToTensor(), v1.Normalize(MEAN, STD)], v1.CenterCrop(30), "pads floats"),
    ([SMALL, v1.ToTensor()], v1.ConvertImageDtype(torch.float64), "torch.float64"),
    ([SMALL, v1.ToTensor()], v1.Normalize(torch.rand(3, 20, 24), 1), "reading it failed"),
    ([SMALL, v1.PILToTensor(), v1.Grayscale()], v1.RandomInvert(1), "grey tensor"),
    ([SMALL, v1.Grayscale()], rotate, "rotate"),
]


@pytest.mark.parametrize(("known", "step", "reason"), UNKNOWN)
def test_from_an_unknown_step_on_the_users_code_runs(tmp_path, known, step, reason):
    last = v1.RandomHorizontalFlip(1)
    transform = v1.Compose([v1.Compose([*known, step]), last])
    with pytest.warns(UserWarning, match=reason) as caught:
        recipe = Images(transform, label_key=None)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert list(map(id, recipe.python_steps)) == [id(step), id(last)]
    found = [image for (image,) in TFRecordShards(stored(tmp_path, IMAGES), transform=recipe)]
    assert_close(found, theirs(IMAGES, transform))
    assert {type(image) for image in found} == {torch.Tensor}


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize(
    "steps",
    [
        lambda: [v2.ToTensor(), v2.Normalize(MEAN, STD, inplace=True), v2.CenterCrop(9)],
        lambda: [v1.ToTensor(), v1.CenterCrop(30), v1.RandomVerticalFlip(1), v1.Normalize(0.5, 2)],
        lambda: [v1.Grayscale(), v1.RandomInvert(1), v1.ToTensor(), v1.Normalize([0.1], [0.3])],
        lambda: [v1.Grayscale(), v1.Grayscale(3), v1.PILToTensor(), v1.ToPILImage(), v1.Resize(9)],
        lambda: [v2.ToImage(), v2.ToDtype(torch.bfloat16, True), v2.Normalize(MEAN, STD)],
        lambda: [v2.PILToTensor(), v2.ToDtype(torch.float32), v2.ToPureTensor()],
        lambda: [torch.nn.Sequential(v2.PILToTensor(), v1.ConvertImageDtype(torch.half))],
    ],
)
def test_conversions_are_exact(tmp_path, steps):
    transform = v2.Compose([SMALL, *steps()])
    assert_close(ours(stored(tmp_path, IMAGES), transform), theirs(IMAGES, transform))


def test_nothing_moves_an_erased_patch_but_the_users_code():
    flip = v1.RandomHorizontalFlip()
    assert Images(v1.Compose([v1.ToTensor(), v1.RandomErasing(), flip])).python_steps == [flip]


def test_a_python_step_gets_the_small_image_as_the_type_that_it_would(tmp_path):
    seen, path = [], stored(tmp_path, IMAGES[:1])

    def note(image):
        seen.append((type(image).__name__, v2.functional.get_size(image)))
        return image

    views = [v2.Compose([SMALL, *steps, note]) for steps in ([], [v2.ToImage()], [v1.ToTensor()])]
    list(TFRecordShards(path, transform=Images(views, label_key=None)))
    assert seen == [(name, [20, 24]) for name in ("Image", tv_tensors.Image.__name__, "Tensor")]


def jitter(image):
    return image + random.random() + torch.rand(())


@pytest.mark.parametrize("workers", [0, 2])
def test_python_steps_are_seeded_by_the_record_and_keep_the_options(tmp_path, workers):
    transform = v1.Compose([SMALL, v1.ToTensor(), jitter])
    recipe = Images([transform, transform, SMALL], label_key=None, channels_last=True, dtype="half")
    assert recipe.python_steps == [jitter]
    path, state = stored(tmp_path, IMAGES[:1] * 4), torch.get_rng_state()
    singles = [views for (views,) in TFRecordShards(path, transform=recipe)]
    assert torch.equal(state, torch.get_rng_state())
    dataset = TFRecordShards(path, transform=recipe, batch_size=2)
    batches = [views for (views,) in DataLoader(dataset, None, num_workers=workers)]
    for view in range(3):
        assert all(
            batch[view].is_contiguous(memory_format=torch.channels_last) for batch in batches
        )
        whole = torch.cat([batch[view] for batch in batches])
        assert whole.dtype == torch.half and whole.equal(torch.stack([s[view] for s in singles]))
    assert len({float(image[0, 0, 0]) for views in singles for image in views[:2]}) == 8


def test_a_function_may_give_several_pillow_images(tmp_path):
    recipe = Images(v1.Compose([SMALL, v1.FiveCrop(7)]), label_key=None)
    ((crops,),) = TFRecordShards(stored(tmp_path, IMAGES), transform=recipe, batch_size=4)
    assert [(crop.shape, crop.dtype) for crop in crops] == [((4, 3, 7, 7), torch.uint8)] * 5


def test_a_pickle_reads_as_the_original_did_and_does_not_warn_again(tmp_path):
    transform = timm.data.create_transform(16, True, auto_augment="rand-m9-t3aw")
    transform.transforms.append(jitter)
    recipe, path = Images(transform, label_key=None), stored(tmp_path, IMAGES)
    transform.transforms[0].size = 8, 8
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        copied = pickle.loads(pickle.dumps(recipe))
    assert copied.python_steps == [jitter]
    one, other = ([i for (i,) in TFRecordShards(path, transform=r)] for r in (recipe, copied))
    assert_close(one, other)
    assert one[0].shape == (3, 16, 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transform": None}, "must be a function"),
        ({"transform": []}, "must be a function"),
        ({"transform": v1.ToTensor}, "must be a function"),
        ({"dtype": torch.uint8}, "end the transform before floats"),
        ({"dtype": "float64"}, "float16"),
        ({"on_device": "decode"}, "normalize"),
        ({"on_device": "normalize", "transform": v1.Resize(9)}, "one size"),
        ({"on_device": "normalize", "transform": rotate}, "rotate is not one"),
        ({"label_key": "image/encoded"}, "two different"),
        ({"label_offset": 1.5}, "integer"),
        ({"keep": 3}, "keep must be a list"),
        ({"keep": {"id": int}}, "keep must map"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        Images(**{"transform": SMALL, **arguments})


@pytest.mark.parametrize("backend", ["python", "numba"])
@pytest.mark.parametrize(
    ("step", "size", "error", "message"),
    [
        (v1.RandomCrop(40), (30, 60), FeatureError, "gets 30 x 60 pixels, where it needs 40 x 40"),
        (v1.GaussianBlur(9), (60, 4), FeatureError, "gets 60 x 4 pixels, where it needs 5 x 5"),
        (v1.Resize(20, max_size=30), (1, 60), FeatureError, "would leave with none"),
        (v1.Resize(256), (1, 60000), CorruptRecordError, "resizing 1 x 60000 to 256 x 15360000"),
    ],
)
def test_an_image_that_does_not_suit_is_named(tmp_path, backend, step, size, error, message):
    path = stored(tmp_path, [*IMAGES, encoded(picture(*size))])
    with pytest.raises(error, match=f"record 4 .*'image/encoded'.*{message}"):
        ours(path, step, backend)


@pytest.mark.slow
def test_only_the_operations_in_use_are_compiled_and_no_library_is_imported(tmp_path):
    code = """
        import sys, torch, tfbridge
        tfbridge.Images(torch.nn.Identity())
        print(*{"torchvision", "timm"} & set(sys.modules))
        from torchvision.transforms import ColorJitter, RandomResizedCrop
        for step in RandomResizedCrop(8), ColorJitter(0.5, 0.5):
            tfbridge.TFRecordShards(sys.argv[1], transform=tfbridge.Images(step))
            print(sys.modules["tfbridge.images.augment.kernels.running"]._compiled.cache_info().currsize)
        print("tfbridge.images.imagenet.kernels" in sys.modules)
    """
    assert run_code(code, stored(tmp_path, IMAGES)).stdout == "\n0\n1\nFalse\n"


def test_a_dataset_that_was_pickled_with_other_opcodes_is_refused(tmp_path):
    recipe = Images(SMALL, label_key=None)
    dataset = TFRecordShards(stored(tmp_path, IMAGES), transform=recipe)
    del views_of(recipe)[0]._code_version
    with pytest.raises(ValueError, match="pickled by another tfbridge"):
        list(pickle.loads(pickle.dumps(dataset)))
