"""The items of both image recipes: labels, kept features, views, formats, and every wrapper."""

import re

import numpy as np
import pytest
import torch
import torchvision.transforms as v1
from prepared import prepare
from support import encoded, image_records, jpeg_kinds, picture, plain, write
from torch.utils.data import DataLoader
from transforming import MEAN, STD, assert_close, stored, theirs

from tfbridge import (
    CorruptRecordError,
    FeatureError,
    FeatureList,
    FixedLen,
    ImageNet,
    Images,
    IndexedShards,
    Loader,
    Mix,
    Ragged,
    TFBridgeError,
    TFDSDataset,
    TFRecordShards,
    Tokens,
    VarLen,
    encode_sequence_example,
)

CROP = v1.Compose([v1.RandomResizedCrop(12), v1.ToTensor(), v1.Normalize(MEAN, STD)])
IMAGES = [encoded(picture(40 + n, 50, n), "PNG" if n % 9 == 0 else "JPEG") for n in range(40)]
KEEP = {
    "name": FixedLen((), "bytes"),
    "score": FixedLen((2,), "float32"),
    "tags": VarLen("int64"),
    "words": VarLen("bytes"),
    "steps": FeatureList("int64"),
}
pytestmark = pytest.mark.filterwarnings("ignore:Images runs", "ignore:this pass repeats")


def records(numbers):
    for n in numbers:
        context = {"id": n, "name": f"{n}.jpg", "score": [n / 2, 1.0], "weight": n / 4}
        context |= {"tags": np.arange(n % 3), "words": [b"w"] * (n % 2 + 1)}
        context |= {"image/encoded": IMAGES[n], "image/class/label": n + 1}
        yield encode_sequence_example(context, {"steps": [[n], [n, n]][: n % 2 + 1]})


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "f", records(range(40)))


def unchanged(image):
    return image


RECIPES = {
    "Images": lambda **options: Images(CROP, **options),
    "Images with Python": lambda **options: Images(v1.Compose([CROP, unchanged]), **options),
    "ImageNet": lambda **options: ImageNet(train=True, size=12, **options),
}


@pytest.fixture(params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


def test_an_item_has_the_parts_that_were_asked_for(path, recipe):
    def first(**options):
        return next(iter(TFRecordShards(path, transform=recipe(**options), batch_size=2)))

    images, labels = first()
    assert (images.shape, labels.tolist()) == ((2, 3, 12, 12), [0, 1])
    (alone,) = first(label_key=None)
    same, kept = first(label_key=None, keep=["id", "name", "weight"])
    assert alone.equal(images) and same.equal(images)
    assert plain(kept) == {"id": [0, 1], "name": [b"0.jpg", b"1.jpg"], "weight": [0, 0.25]}
    assert (kept["id"].dtype, kept["weight"].dtype) == (torch.int64, torch.float32)
    assert plain(first(keep="image/class/label")[1:]) == [[0, 1], {"image/class/label": [1, 2]}]


@pytest.mark.parametrize("options", [{}, {"cache": 1 << 26}, {"backend": "python"}])
@pytest.mark.parametrize("batch_size", [None, 37])
def test_kept_features_are_what_specs_give(path, recipe, options, batch_size):
    options = {"batch_size": batch_size, "shuffle": True, "num_threads": 2, **options}
    expected = list(TFRecordShards(path, KEEP, **options))
    dataset = TFRecordShards(path, transform=recipe(keep=KEEP), **options)
    for _ in range(2):
        dataset.set_epoch(0)
        found = [kept for *_, kept in dataset]
        assert plain(found) == plain(expected)
        assert list(map(type, found[0].values())) == list(map(type, expected[0].values()))


def test_the_familiar_form_and_random_access_collate_alike(path, recipe):
    transform = recipe(keep=KEEP)
    (expected,) = TFRecordShards(path, transform=transform, batch_size=40)
    for dataset in (
        TFRecordShards(path, transform=transform),
        IndexedShards(path, transform=transform, seed=0),
    ):
        (batch,) = DataLoader(dataset, 40)
        assert plain(batch) == plain(expected) and type(batch[2]["tags"]) is Ragged


def test_a_mix_keeps_each_row_together(tmp_path, recipe):
    transform = recipe(keep=KEEP, channels_last=True)
    parts = range(20), range(20, 40)
    paths = [write(tmp_path / str(part.start), records(part)) for part in parts]
    mix = Mix([TFRecordShards(p, transform=transform) for p in paths], [1, 1], batch_size=40)
    ((images, labels, kept),) = mix
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert labels.tolist() != sorted(labels.tolist()) == list(range(40))
    assert plain(kept["name"]) == [b"%d.jpg" % n for n in labels]
    assert plain(kept["tags"]) == [list(range(n % 3)) for n in labels]


@pytest.mark.parametrize("cache", [None, 1 << 26])
def test_skipping_passes_over_a_damaged_image(tmp_path, recipe, cache):
    images = [*IMAGES[:3], IMAGES[3][:700], b"no image", *IMAGES[5:8]]
    path = write(
        tmp_path / "f", ({**record, "id": n} for n, record in enumerate(image_records(images)))
    )
    options = {"transform": recipe(keep=["id"]), "batch_size": 4, "cache": cache}
    with pytest.raises(CorruptRecordError, match=r"record 3 .*'image/encoded'.*truncated"):
        list(TFRecordShards(path, **options))
    batches = list(TFRecordShards(path, on_error="skip", **options))
    assert all(labels.equal(kept["id"]) for _, labels, kept in batches)
    assert {int(n) for _, labels, _ in batches for n in labels} == {0, 1, 2, 5, 6, 7}


@pytest.mark.parametrize("kind", ["4:2:0", "grey", "progressive", "restart markers", "CMYK"])
def test_a_truncated_jpeg_never_gives_grey_rows(tmp_path, kind):
    jpeg = jpeg_kinds(picture(300, 200))[kind]
    path = stored(tmp_path, [jpeg, jpeg[: len(jpeg) // 2] + b"\xff\xd9"])
    with pytest.raises(CorruptRecordError, match=r"record 1 .*truncated"):
        list(TFRecordShards(path, transform=Images(v1.Resize((9, 9)), label_key=None)))


def test_the_cache_holds_each_recipes_own_pixels(path, backend):
    for recipe in ImageNet(train=True, size=12), Images([CROP, v1.CenterCrop(45)]):
        options = {"transform": recipe, "batch_size": 40, "backend": backend}
        cached, fresh = (TFRecordShards(path, cache=size, **options) for size in (1 << 26, None))
        for epoch in 0, 1:
            cached.set_epoch(epoch), fresh.set_epoch(epoch)
            assert plain(list(cached)) == plain(list(fresh))


def test_on_tfds_the_keys_and_the_offset_come_from_the_dataset(tmp_path, recipe):
    directory = prepare(tmp_path / "toy" / "1.0.0")
    options = {"shuffle": False, "batch_size": 10}
    ((images, labels, kept),) = TFDSDataset(directory, transform=recipe(keep=["id"]), **options)
    assert plain([labels, kept]) == [[n % 3 for n in range(10)], {"id": list(range(10))}]
    unlabelled = TFDSDataset(directory, transform=recipe(label_key=None), **options)
    assert next(iter(unlabelled))[0].equal(images)
    assert len(next(iter(unlabelled.read_single_image()))) == 2


def test_images_of_one_stored_size_need_no_crop_and_others_say_so(tmp_path):
    images, transform = [encoded(picture(6, 8, n), "PNG") for n in range(3)], v1.ToTensor()
    recipe = Images([transform, v1.CenterCrop(4)], label_key=None, channels_last=True)
    (((whole, _),),) = TFRecordShards(stored(tmp_path, images), transform=recipe, batch_size=3)
    assert whole.is_contiguous(memory_format=torch.channels_last)
    assert_close(list(whole), theirs(images, transform))
    options = {"transform": Images(transform, label_key=None), "batch_size": 2}
    with pytest.raises(FeatureError, match=r"\(3, 40, 50\) and \(3, 41, 50\).*collate_fn"):
        list(TFRecordShards(stored(tmp_path, IMAGES), **options))
    assert (
        len(next(iter(TFRecordShards(stored(tmp_path, IMAGES), collate_fn=list, **options)))) == 2
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1]),
        ({"label_offset": 0}, [1, 2]),
        ({"label_key": "id"}, [0, 1]),
        ({"label_key": "id", "label_offset": -3}, [3, 4]),
    ],
)
def test_the_label_offset(path, options, expected):
    dataset = TFRecordShards(path, transform=Images(CROP, **options), batch_size=2)
    assert next(iter(dataset))[1].tolist() == expected


@pytest.fixture(params=["timm", "torchvision"])
def augment(request):
    if request.param == "torchvision":
        erasers = v1.RandomErasing(0.7, value="random"), v1.RandomErasing(0.7)
        return v1.Compose([*CROP.transforms, *erasers])
    timm = pytest.importorskip("timm")  # `make test-gpu` does without it.
    return timm.data.create_transform(20, True, re_prob=0.7, re_mode="pixel", re_count=3)


FORMATS = [
    {},
    {"channels_last": True},
    {"dtype": "float16"},
    {"dtype": torch.bfloat16, "channels_last": True},
]


@pytest.mark.parametrize("options", FORMATS)
def test_formats_hold_the_same_values(path, augment, options):
    plainly, found = (
        next(iter(TFRecordShards(path, transform=Images(augment, **chosen), batch_size=40)))[0]
        for chosen in ({}, options)
    )
    assert str(options.get("dtype", "float32")) in str(found.dtype)
    assert found.equal(plainly.to(found.dtype))
    assert found.is_contiguous(memory_format=torch.channels_last) == ("channels_last" in options)


@pytest.mark.parametrize("options", FORMATS)
def test_normalising_and_erasing_on_the_device_give_the_same_values(path, device, augment, options):
    grey = v1.Compose([v1.CenterCrop(9), v1.Grayscale(), v1.ToTensor(), v1.RandomErasing(value=2)])
    views = [augment, grey, v1.CenterCrop(7)]

    def loaded(workers=0, **more):
        recipe = Images(views, keep=KEEP, **options, **more)
        dataset = TFRecordShards(path, transform=recipe, batch_size=30, remainder="mask")
        return list(Loader(dataset, workers, device))

    for one, other in zip(loaded(1, on_device="normalize"), loaded()):
        assert plain([one[0][1:], one[1]]) == plain([other[0][1:], other[1]])
        for found, expected in zip(one[0][0], other[0][0]):
            assert (found.device.type, found.dtype) == (device, expected.dtype)
            assert found.equal(expected)
        assert one[0][0][0].stride() == other[0][0][0].stride()


@pytest.mark.parametrize(
    "make",
    [
        lambda mean=MEAN: Images(
            v1.Compose(
                [v1.CenterCrop(9), v1.ToTensor(), v1.Normalize(mean, STD), v1.RandomErasing()]
            ),
            keep=["id"],
            on_device="normalize",
        ),
        lambda mean=None: ImageNet(
            size=9, mean=mean, label_key=None, keep=["id"], on_device="normalize"
        ),
    ],
)
def test_a_mix_finishes_on_the_device_if_its_recipes_are_alike(path, device, make):
    def mix(*recipes):
        return Mix(
            [TFRecordShards(path, transform=recipe) for recipe in recipes], [1, 1], batch_size=80
        )

    ((images, *_, kept),) = Loader(mix(make(), make()), device=device)
    ((alone, *_),) = Loader(TFRecordShards(path, transform=make(), batch_size=40), device=device)
    assert (images == alone[kept["id"]]).float().mean() > 0.7  # But for what is erased.
    for other in make((9, 9, 9)), ImageNet(size=9):
        with pytest.raises(ValueError, match="normalise and erase alike"):
            mix(make(), other)


def test_imagenets_mean_and_std_can_be_given_or_set(path, tmp_path):
    def images(recipe):
        return next(iter(Loader(TFRecordShards(path, transform=recipe, batch_size=4))))[0]

    levels = images(ImageNet(size=9, mean=0, std=1))
    expected = (levels - torch.tensor([10.0, 20, 30])[:, None, None]) / 4
    assert images(ImageNet(size=9, mean=(10, 20, 30), std=4)).equal(expected)
    recipe = ImageNet(size=9)
    opened = TFDSDataset(prepare(tmp_path / "toy" / "1.0.0"), transform=recipe, batch_size=10)
    recipe.mean, recipe.std = np.array([10, 20, 30]), 4
    assert (recipe.mean, recipe.std) == ((10, 20, 30), (4, 4, 4)) and images(recipe).equal(expected)
    assert next(iter(opened))[0].max() > 30
    with pytest.raises(ValueError, match=r"Multiply .* by 255"):
        ImageNet(std=STD)
    for name, wrong in ("mean", (1, 2)), ("mean", "grey"), ("std", 0), ("std", float("nan")):
        with pytest.raises(ValueError, match=f"{name} must be one"):
            setattr(recipe, name, wrong)


@pytest.mark.parametrize(
    ("change", "options", "advice", "mended"),
    [
        ({"image/class/label": None}, {}, "label_key=None", {"label_key": None}),
        (
            {"image/class/label": 0.5},
            {},
            "goes in keep=",
            {"label_key": None, "keep": ["image/class/label"]},
        ),
        (
            {"image/class/label": [1, 2]},
            {},
            "give keep= a spec",
            {"label_key": None, "keep": {"image/class/label": VarLen("int64")}},
        ),
        ({"image/class/label": 0}, {}, "Set label_offset", {"label_offset": 0}),
        ({"image/encoded": None, "photo": IMAGES[1]}, {}, "image_key=", {"image_key": "photo"}),
        ({"id": [1, 2]}, {"keep": ["id"]}, "Give keep= a dict", {"keep": {"id": VarLen("int64")}}),
        ({"id": 1}, {"keep": {"id": VarLen("bytes")}}, "dtype that is stored", {"keep": ["id"]}),
        ({}, {"keep": ["idd"]}, "Check its spelling", {}),
    ],
)
def test_advice_under_a_recipe_can_be_followed(tmp_path, recipe, change, options, advice, mended):
    record = {**image_records(IMAGES[1:2])[0], **change}
    path = write(
        tmp_path / "f", [{key: value for key, value in record.items() if value is not None}]
    )
    with pytest.raises(TFBridgeError, match=advice) as caught:
        list(TFRecordShards(path, transform=recipe(**options)))
    assert not re.search("features=|`features`", str(caught.value))
    assert len(list(TFRecordShards(path, transform=recipe(**mended)))) == 1


@pytest.mark.parametrize("recipe", [Images(CROP), ImageNet(), Tokens(4)])
@pytest.mark.parametrize("record", [b"\xff\xff", {"input_ids": 0.5, "image/encoded": 1}])
def test_no_error_under_a_recipe_advises_features(tmp_path, backend, recipe, record):
    with pytest.raises(TFBridgeError, match=r"read_records|another key") as caught:
        list(TFRecordShards(write(tmp_path / "f", [record]), transform=recipe, backend=backend))
    assert not re.search("features=|`features`", str(caught.value))
