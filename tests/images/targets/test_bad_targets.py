"""Targets that cannot be right are errors, which say where they are and what to do."""

import numpy as np
import pytest
import torchvision.transforms as v1
from PIL import Image, ImageOps
from scenes import (
    BOXES,
    CLASSES,
    DETECTION,
    EVERYTHING,
    INSTANCES,
    LABELS,
    SEGMENTATION,
    SIDES,
    loaded,
    mask_file,
    scene,
    shard_of,
)
from support import encoded, picture
from torchvision.transforms import v2

from tfbridge import (
    Boxes,
    Clips,
    CorruptRecordError,
    EncodedImage,
    FeatureError,
    FixedLen,
    ImageNet,
    Images,
    Masks,
    RawArray,
    TFRecordShards,
    VarLen,
)

pytestmark = pytest.mark.filterwarnings("ignore:Images runs")

GOOD = scene(0, 3, size=(30, 40))
WRONG_SIZE = mask_file(np.ones((30, 41)))
FLIP = v2.RandomHorizontalFlip()
ONLY_ALPHA = Image.merge("LA", [Image.new("L", (40, 30)), picture(30, 40).convert("L")])

# What is changed in a record, and the message.
FAULTS = {
    "mask size": ({CLASSES: WRONG_SIZE}, r"'mask'\]: expected a mask of 30 x 40.*found 30 x 41"),
    "turned mask": ({CLASSES: mask_file(np.ones((40, 30)))}, "EXIF rotation"),
    "size of a bitmap": ({CLASSES: encoded(Image.new("L", (4, 3)), "BMP")}, "found 3 x 4"),
    "instance size": ({INSTANCES: [*GOOD[INSTANCES][:2], WRONG_SIZE]}, "mask 2: expected a mask"),
    "no mask": ({CLASSES: []}, "expected one mask .* found 0"),
    "two masks": ({CLASSES: [GOOD[CLASSES]] * 2}, "found 2. .*instances=True"),
    "colours": ({CLASSES: encoded(picture(30, 40), "PNG")}, "found one with colours"),
    "alpha": ({CLASSES: encoded(ONLY_ALPHA, "PNG")}, "only in the alpha"),
    "few masks": ({INSTANCES: GOOD[INSTANCES][:2]}, r"'masks'\]: expected 3 .* found 2"),
    "few labels": ({LABELS: [1, 2]}, r"'labels'\]: expected 3 .*'boxes'.* found 2"),
    "no labels": ({LABELS: []}, "expected 3 .* found 0"),
    "few sides": ({SIDES[3]: [0.5]}, "3 xmax, 1 ymax"),
    "pixels": ({SIDES[2]: [0.5, 17.0, 0.5]}, "expected fractions .* 17.*normalized=False"),
    "nan": ({SIDES[0]: [0.0, np.nan, 0.0]}, "expected finite numbers"),
}


@pytest.mark.parametrize("options", [{}, {"cache": 1 << 26}, {"read_ahead": 1}], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_record_is_named_and_can_be_skipped(tmp_path, fault, options):
    changes, message = FAULTS[fault]
    records = [{**GOOD, "id": number} for number in range(8)]
    records[5].update(changes)
    path = shard_of(tmp_path, records)
    recipe = Images(FLIP, targets=EVERYTHING, keep=["id"])
    with pytest.raises(FeatureError, match=rf"record 5 at .*targets\[.*{message}"):
        list(TFRecordShards(path, transform=recipe, batch_size=4, **options))
    options = {**options, "on_error": "skip", "remainder": "uneven", "batch_size": 4}
    batches = TFRecordShards(path, transform=recipe, **options)
    assert [n for *_, kept in batches for n in kept["id"].tolist()] == [0, 1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize("cut", [slice(60), slice(-20), slice(0)])
def test_a_damaged_mask(tmp_path, backend, cut):
    path = shard_of(tmp_path, [{**GOOD, INSTANCES: [file[cut] for file in GOOD[INSTANCES]]}])
    with pytest.raises(CorruptRecordError, match=r"record 0 .*targets\['masks'\], mask 0: "):
        loaded(path, FLIP, EVERYTHING, backend=backend)


def test_the_mask_of_an_object_that_is_dropped_is_checked_too(tmp_path):
    record = {**GOOD, **dict.fromkeys(SIDES, np.zeros(3, "f4")), INSTANCES: [WRONG_SIZE] * 3}
    with pytest.raises(FeatureError, match="found 30 x 41"):
        loaded(shard_of(tmp_path, [record]), v2.SanitizeBoundingBoxes(), EVERYTHING)


def test_fractions_where_pixels_were_declared(tmp_path):
    with pytest.raises(FeatureError, match=r"record 0 .*expected pixels.*leave out normalized"):
        loaded(shard_of(tmp_path, [GOOD]), FLIP, {"boxes": Boxes(BOXES, normalized=False)})


def test_a_list_of_boxes(tmp_path):
    path = shard_of(tmp_path, [{**GOOD, "boxes": [0.1] * 7}])
    with pytest.raises(ValueError, match="Give Boxes a format"):
        loaded(path, FLIP, {"boxes": Boxes("boxes")})
    with pytest.raises(FeatureError, match=r"four numbers for each box .* found 7"):
        loaded(path, FLIP, {"boxes": Boxes("boxes", format="xywh")})


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ({"boxes": Boxes("image/object/box")}, "no sampled record has .*image/object/bbox/xmin"),
        ({"boxes": Boxes(SIDES[0])}, "holds the four numbers|without a final /xmin"),
        ({"boxes": Boxes(CLASSES)}, "holds bytes"),
        ({"mask": CLASSES}, r"Masks\("),
    ],
)
def test_keys_that_do_not_fit_the_dataset(tmp_path, targets, message):
    with pytest.raises(ValueError, match=message):
        loaded(shard_of(tmp_path, [GOOD]), v2.Identity(), targets)


def test_boxes_that_no_record_has_are_worth_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="image/object/bbox/xmin' is in none"):
        loaded(shard_of(tmp_path, [scene(0, 0)] * 20), FLIP, DETECTION)


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (FLIP, {"targets": [Boxes(BOXES)]}, "must be a dict by name"),
        (FLIP, {"targets": {}}, "must be a dict by name"),
        (FLIP, {"targets": {"a": Boxes("a"), "b": Boxes("b")}}, "one set"),
        (FLIP, {"targets": {"a": 3}}, "targets must map"),
        (FLIP, {"targets": DETECTION, "label_key": "class"}, "take the place of the label"),
        (FLIP, {"targets": DETECTION, "label_offset": 1}, "take the place of the label"),
        (v1.RandomHorizontalFlip(), {"targets": DETECTION}, "takes only an image.*v2"),
        (v2.RandomApply([v1.Resize(9)]), {"targets": DETECTION}, "takes only an image"),
        (v2.RandAugment(), {"targets": SEGMENTATION}, "cannot move the boxes or masks"),
        (ImageOps.exif_transpose, {"targets": DETECTION}, "cannot turn targets"),
        (v2.SanitizeBoundingBoxes(), {"targets": {"b": Boxes("b")}}, "labels_getter=None"),
        (FLIP, {"targets": {"mask": EncodedImage(1)}}, r"targets has 'mask'.*Masks\('mask'\)"),
        (FLIP, {"targets": {"left": SIDES[0]}}, r"Boxes\('image/object/bbox'\)"),
    ],
)
def test_wrong_arguments(transform, options, message):
    with pytest.raises(ValueError, match=message):
        Images(transform, **options)


def test_wrong_specs():
    with pytest.raises(ValueError, match="cxcywh"):
        Boxes("boxes", format="coco")
    with pytest.raises(ValueError, match="name of a feature"):
        Masks(None)


def test_a_step_that_gives_only_the_image(tmp_path):
    with pytest.raises(ValueError, match=r"record 0 .*return \(image, target\), found Image"):
        loaded(shard_of(tmp_path, [GOOD]), lambda image, _: image, DETECTION, python_steps=1)


def rotate(image):
    return image.rotate(180)


KEPT_TARGETS = [
    {CLASSES: EncodedImage(0, like="pillow")},
    {CLASSES: EncodedImage()},
    {CLASSES: FixedLen((), "bytes")},
    {INSTANCES: VarLen("bytes")},
    [CLASSES],
    ["annotation"],
    {"mask": RawArray((30, 40), "uint8")},
    dict.fromkeys(SIDES, VarLen("float32")),
    {"objects/bbox": VarLen("float32")},
]
RANDOM_GEOMETRY = [
    v1.RandomHorizontalFlip(),
    v2.RandomResizedCrop(9),
    v2.RandomCrop(9),
    v2.RandomApply([v2.CenterCrop(9)]),
    v2.RandomChoice([v2.Identity(), v2.Pad(2)]),
    v1.RandAugment(),
    v2.RandomRotation(9),
    v2.RandomPerspective(),
    v1.Compose([rotate, v1.RandomApply([v1.RandomVerticalFlip()])]),
]
OTHER_STEPS = [
    v2.Resize((9, 9)),
    v2.Compose([v2.ColorJitter(0.4, 0.4), v2.RandomGrayscale(), v2.Resize(9), v2.CenterCrop(9)]),
    v2.RandomHorizontalFlip(0),
    v1.Compose([v1.ToTensor(), v1.RandomErasing()]),
]


@pytest.fixture
def path(tmp_path):
    extras = {"annotation": GOOD[CLASSES], "mask_path": "a.png", "has_mask": 1, "box": 7}
    return shard_of(tmp_path, [{**GOOD, **extras, "attention_mask": [1, 1, 0]}])


@pytest.mark.parametrize("keep", KEPT_TARGETS, ids=str)
def test_keeping_targets_beside_a_flip(path, keep):
    for make_recipe in (
        lambda: Images(FLIP, label_key=None, keep=keep),
        lambda: Images(FLIP, targets=SEGMENTATION, keep=keep),
        lambda: ImageNet(train=True, label_key=None, keep=keep),
        lambda: Clips(FLIP, train=False, label_key=None, keep=keep),
    ):
        with pytest.raises(ValueError, match=r"keep has .*at random.*targets"):
            TFRecordShards(path, transform=make_recipe())


@pytest.mark.parametrize("transform", RANDOM_GEOMETRY, ids=lambda step: type(step).__name__)
def test_keeping_a_mask_beside_any_random_geometry(transform):
    with pytest.raises(ValueError, match="targets"):
        Images(transform, keep=KEPT_TARGETS[0])


@pytest.mark.parametrize("transform", OTHER_STEPS, ids=lambda step: type(step).__name__)
def test_without_random_geometry_a_mask_can_be_kept(path, transform):
    recipe = Images(transform, label_key=None, keep=KEPT_TARGETS[0])
    ((_, kept),) = TFRecordShards(path, transform=recipe)
    assert kept[CLASSES].shape == (30, 40, 1)


@pytest.mark.parametrize(
    "keep",
    [
        ["mask_path", "has_mask", "box", "image/encoded"],
        {"attention_mask": FixedLen((3,), "int64"), LABELS: VarLen("int64")},
    ],
)
def test_what_only_sounds_like_a_target_can_be_kept(path, keep):
    ((_, kept),) = TFRecordShards(path, transform=Images(FLIP, label_key=None, keep=keep))
    assert list(kept) == list(keep)
