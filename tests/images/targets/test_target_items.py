"""Items and batches with targets, and how they go with the rest of the pipeline."""

import pickle
import time

import numpy as np
import pytest
import torch
from PIL import Image
from scenes import (
    BOXES,
    CLASSES,
    DETECTION,
    EVERYTHING,
    INSTANCES,
    SEGMENTATION,
    SIDES,
    TO_FLOATS,
    WITH_INSTANCES,
    assert_same_item,
    loaded,
    mask_file,
    scene,
    shard_of,
    torchvisions_input,
)
from support import encoded, plain
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from tfbridge import (
    Boxes,
    FixedLen,
    Images,
    IndexedShards,
    Loader,
    Masks,
    Mix,
    TFRecordShards,
    VarLen,
)
from tfbridge.images.targets.masks import PendingMasks

pytestmark = pytest.mark.filterwarnings("ignore:Images runs")

RECORDS = [scene(number, number % 4) for number in range(12)]
CROP = v2.Compose([v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes()])
FLIP = v2.RandomHorizontalFlip(1)
SMALL = v2.Resize((20, 24))
AS_INTEGERS = v2.ToDtype({tv_tensors.Mask: torch.int64, "others": None})


@pytest.fixture
def path(tmp_path):
    return shard_of(tmp_path, RECORDS)


def first_batch(path, transform, targets, **options):
    recipe = Images(transform, targets=targets, **options)
    return next(iter(TFRecordShards(path, transform=recipe, batch_size=4)))


def unchanged(image, target):
    return image, target


def to_small(image, target):
    return SMALL(image, target)


@pytest.mark.parametrize(
    ("steps", "is_stacked"),
    [
        ([SMALL], True),
        ([SMALL, AS_INTEGERS], True),
        ([FLIP], False),
        ([v2.Resize(20)], False),
        ([SMALL, unchanged], True),
        ([unchanged, SMALL], True),
        ([to_small, FLIP], True),
        ([unchanged], False),
    ],
)
def test_images_are_stacked_if_their_size_is_fixed(path, steps, is_stacked):
    images, targets = first_batch(path, v2.Compose(steps), WITH_INSTANCES)
    assert type(images) is (torch.Tensor if is_stacked else list) and len(images) == 4
    assert type(targets) is list and [len(target["masks"]) for target in targets] == [0, 1, 2, 3]
    assert {type(value) for target in targets for value in target.values()} == {torch.Tensor}

    images, target = first_batch(
        path, v2.Compose(steps), {**SEGMENTATION, "id": FixedLen((), "int64")}
    )
    assert type(target) is dict and {type(value) for value in target.values()} == {type(images)}
    assert [mask.shape for mask in target["mask"]] == [image.shape[1:] for image in images]
    assert list(map(int, target["id"])) == [0, 1, 2, 3]


@pytest.mark.parametrize("steps", [[FLIP], [unchanged, v2.Resize(20)], [v2.RandomPerspective()]])
def test_images_that_only_happen_to_be_of_one_size_are_a_list(tmp_path, steps):
    path = shard_of(tmp_path, [scene(number, 1, size=(30, 30)) for number in range(4)])
    images, target = first_batch(path, v2.Compose(steps), SEGMENTATION)
    assert type(images) is type(target["mask"]) is list


def test_an_image_with_no_objects_is_ordinary(path):
    _, (target, *_) = first_batch(path, CROP, WITH_INSTANCES)
    forms = {name: (value.shape, value.dtype) for name, value in target.items()}
    assert forms == {
        "boxes": ((0, 4), torch.float32),
        "labels": ((0,), torch.int64),
        "masks": ((0, 24, 24), torch.uint8),
    }


@pytest.mark.filterwarnings("error")
def test_so_are_a_few_records_with_none(tmp_path):
    ((_, target),) = loaded(shard_of(tmp_path, [scene(0, 0)]), CROP, WITH_INSTANCES)
    assert list(map(len, target.values())) == [0, 0, 0]


def test_kept_features_and_options_for_the_image(path):
    transform = v2.Compose([SMALL, *TO_FLOATS])
    options = {"keep": ["id"], "channels_last": True, "dtype": "bfloat16"}
    for steps in transform, v2.Compose([transform, unchanged]):
        images, targets, kept = first_batch(path, steps, EVERYTHING, **options)
        assert images.dtype == torch.bfloat16
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert [value.dtype for value in targets[1].values()][:3] == [
            torch.float32,
            torch.int64,
            torch.uint8,
        ]
        assert kept["id"].tolist() == [0, 1, 2, 3]


def test_an_unknown_step_gets_the_image_and_its_targets_together(path):
    seen = []

    def mirror(image, target):
        seen.append((type(image), *map(type, target.values()), target["boxes"].canvas_size))
        return FLIP(image, target)

    steps = [SMALL, v2.ConvertBoundingBoxFormat("XYWH"), mirror, v2.CenterCrop(9), *TO_FLOATS]
    items = loaded(path, v2.Compose(steps), EVERYTHING, python_steps=5)
    types = Image.Image, tv_tensors.BoundingBoxes, torch.Tensor, tv_tensors.Mask, tv_tensors.Mask
    assert set(seen) == {(*types, (20, 24))}
    for item, record in zip(items, RECORDS):
        assert_same_item(item, v2.Compose(steps)(*torchvisions_input(record, EVERYTHING)))


def test_after_to_pure_tensor_a_step_does_what_torchvisions_does(path):
    transform = v2.Compose([v2.ToImage(), v2.ToPureTensor(), FLIP])
    for item, record in zip(loaded(path, transform, EVERYTHING, python_steps=1), RECORDS):
        assert_same_item(item, transform(*torchvisions_input(record, EVERYTHING)))


def test_each_view_has_its_own_targets(path):
    for second in SMALL, to_small:
        images, targets = first_batch(path, [FLIP, second], DETECTION)
        for view, transform in enumerate([FLIP, SMALL]):
            expected = transform(*torchvisions_input(RECORDS[3], DETECTION))
            assert_same_item((images[view][3], targets[view][3]), expected)


def test_other_features_of_the_objects_are_dropped_if_the_step_says_so(tmp_path):
    records = [{**scene(n, 9), "area": np.arange(9, dtype=np.float32)} for n in range(3)]
    sanitize = v2.SanitizeBoundingBoxes(labels_getter=lambda pair: pair[1]["area"])
    transform = v2.Compose([v2.CenterCrop(20), sanitize])
    targets = {"boxes": Boxes(BOXES), "area": VarLen("float32"), "id": "id"}
    items = loaded(shard_of(tmp_path, records), transform, targets)
    for number, (_, target) in enumerate(items):
        image, boxes = torchvisions_input(records[number], ["boxes"])
        _, expected = transform(image, {**boxes, "area": torch.arange(9.0)})
        assert target["area"].tolist() == expected["area"].tolist() != list(range(9))
        assert target["id"].tolist() == [number]


def test_the_label_of_the_only_object_may_be_a_single_number(tmp_path):
    path = shard_of(tmp_path, [{**scene(1, 1), **dict.fromkeys(SIDES, 0.5), "label": 7}])
    targets = {"boxes": Boxes(BOXES), "label": FixedLen((), "int64")}
    ((_, target),) = loaded(path, v2.SanitizeBoundingBoxes(), targets)
    assert target["label"].shape == (0,)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ([0.25, 0.5, 0.75, 1.0], {"format": "xyxy"}),
        ([0.5, 0.25, 1.0, 0.75], {"format": "yxyx"}),
        ([0.25, 0.5, 0.5, 0.500001], {"format": "xywh"}),
        ([0.5, 0.75, 0.5, 0.5], {"format": "cxcywh"}),
        ([10, 15, 20, 15], {"format": "xywh", "normalized": False}),
        ([10.0, 15.0, 30.0, 30.0], {"format": "XYXY", "normalized": False}),
    ],
)
def test_each_format_of_a_list_of_boxes(tmp_path, stored, options):
    path = shard_of(tmp_path, [{**scene(0, 0, size=(30, 40)), "boxes": stored * 2}])
    sanitize = v2.SanitizeBoundingBoxes(labels_getter=None)
    ((_, target),) = loaded(path, sanitize, {"boxes": Boxes("boxes", **options)})
    assert target["boxes"].tolist() == [[10, 15, 30, 30]] * 2


def test_sides_that_are_stored_as_whole_pixels(tmp_path):
    path = shard_of(tmp_path, [{**scene(0, 0), **dict(zip(SIDES, [[1], [2], [9], [8]]))}])
    ((_, target),) = loaded(path, v2.Identity(), {"boxes": Boxes(BOXES, normalized=False)})
    assert target["boxes"].tolist() == [[1, 2, 9, 8]]


def mask_files(values):
    """Files that hold these values, as people save them."""
    grey = Image.fromarray(values.astype(np.uint8))
    palette = grey.copy()
    palette.putpalette(bytes(range(255, 0, -1)))
    return [
        *(mask_file(values, kind) for kind in ("palette", "grey", "deep")),
        *(encoded(palette, "PNG", bits=bits) for bits in (1, 2, 4, 8) if values.max() < 2**bits),
        encoded(palette, "PNG", transparency=0),
        *(encoded(grey.convert(mode), "PNG") for mode in ("RGB", "RGBA", "LA")),
        encoded(palette, "BMP"),
        encoded(Image.fromarray(values.astype(np.int32)), "TIFF"),
        *([encoded(Image.fromarray(values > 0), "PNG")] if values.max() == 1 else []),
    ]


@pytest.mark.parametrize("num_classes", [2, 4, 13, 80])
def test_a_mask_gives_its_values_however_it_is_saved(tmp_path, backend, num_classes):
    values = np.random.default_rng(0).integers(0, num_classes, (31, 45))
    values[9:20] = values[9]  # So that the encoder uses several filters.
    records = [{**scene(0, 0, size=(31, 45)), CLASSES: file} for file in mask_files(values)]
    for _, target in loaded(shard_of(tmp_path, records), FLIP, SEGMENTATION, backend=backend):
        assert target["mask"].tolist() == values[:, ::-1].tolist()


def by_id(dataset):
    return {
        int(number): plain((image, target))
        for images, targets, kept in dataset
        for image, target, number in zip(images, targets, kept["id"])
    }


def cropped(path, transform=CROP, **options):
    recipe = Images(transform, targets=WITH_INSTANCES, keep=["id"])
    return TFRecordShards(path, transform=recipe, **{"batch_size": 3, **options})


def test_results_depend_on_nothing_but_the_record_and_the_epoch(path):
    expected = by_id(cropped(path))
    assert len(expected) == 12
    assert by_id(cropped(path, batch_size=5, shuffle=True, num_threads=1)) == expected
    assert by_id(cropped(path, shuffle="stream")) == expected
    assert by_id(cropped(path, read_ahead=1 << 10)) == expected
    assert by_id(DataLoader(cropped(path), None, num_workers=2)) == expected
    assert by_id(pickle.loads(pickle.dumps(cropped(path)))) == expected
    first, second = (by_id(cropped(path, rank=rank, world_size=2)) for rank in range(2))
    assert {**first, **second} == expected
    assert by_id(cropped(path).select([3, 7, 8])).keys() == {3, 7, 8}


def test_a_cache_changes_nothing_though_the_loop_edits_its_batches(path):
    expected = cropped(path)
    cached = cropped(path, cache=1 << 26)
    for _ in range(3):
        batches = list(cached)
        assert by_id(batches) == by_id(expected)
        for _, targets, _ in batches:
            for target in targets:
                for value in target.values():
                    value.zero_()


def test_resuming(path):
    loader = Loader(cropped(path, shuffle=True))
    batches = iter(loader)
    next(batches)
    resumed = Loader(cropped(path, shuffle=True))
    resumed.load_state_dict(loader.state_dict())
    assert by_id(resumed) == by_id(batches) != {}


@pytest.mark.parametrize("transform", [CROP, FLIP, unchanged], ids=["crop", "flip", "python"])
@pytest.mark.parametrize("kind", [TFRecordShards, IndexedShards])
def test_a_dataloader_that_batches_gives_the_same_form(path, transform, kind):
    recipe = Images(transform, targets=WITH_INSTANCES, keep=["id"])
    images, targets, kept = next(iter(DataLoader(kind(path, transform=recipe), batch_size=4)))
    assert type(images) is (torch.Tensor if transform is CROP else list)
    assert [target["masks"].shape[1:] for target in targets] == [i.shape[1:] for i in images]
    assert kept["id"].tolist() == [0, 1, 2, 3]


def test_random_access(path):
    dataset = IndexedShards(path, transform=Images(FLIP, targets=EVERYTHING))
    assert_same_item(dataset[7], FLIP(*torchvisions_input(RECORDS[7], EVERYTHING)))


@pytest.mark.parametrize(
    ("other", "is_stacked"),
    [
        (v2.Resize((24, 24)), True),
        (v2.Compose([CROP, unchanged]), True),
        (SMALL, False),
        (FLIP, False),
    ],
)
def test_a_mixture(path, other, is_stacked):
    members = [cropped(path, transform, batch_size=None) for transform in (CROP, other)]
    batches = list(Mix(members, [1, 1], batch_size=2, shuffle=True))
    assert len(batches) == 12
    for images, targets, _ in batches:
        assert type(images) is (torch.Tensor if is_stacked else list)
        assert [target["masks"].shape[1:] for target in targets] == [i.shape[1:] for i in images]


@pytest.mark.parametrize("targets", [WITH_INSTANCES, SEGMENTATION], ids=["objects", "classes"])
def test_on_a_device(path, device, targets):
    transform = v2.Compose([SMALL, *TO_FLOATS])
    expected = first_batch(path, transform, targets)
    recipe = Images(transform, targets=targets, on_device="normalize")
    found = next(iter(Loader(TFRecordShards(path, transform=recipe, batch_size=4), device=device)))
    assert plain(found) == plain(expected)


def test_on_a_gpu_the_images_cross_as_uint8_unasked(path, gpu):
    transform = v2.Compose([SMALL, *TO_FLOATS])
    dataset = TFRecordShards(path, transform=Images(transform, targets=EVERYTHING), batch_size=4)
    found = next(iter(Loader(dataset, device="cuda")))
    assert plain(found) == plain(first_batch(path, transform, EVERYTHING))
    assert not gpu or max(c.num_bytes for c in gpu.copies if c.is_pinned) == 4 * 3 * 20 * 24


def test_masks_beyond_their_budget_wait_for_their_batch(tmp_path, monkeypatch):
    rendered_bytes = []
    render = PendingMasks.render

    def count_bytes(masks, out=None):
        rendered_bytes.append(masks.num_bytes)
        render(masks, out)

    monkeypatch.setattr(PendingMasks, "render", count_bytes)
    # The first records give no hint of the later ones.
    path = shard_of(tmp_path, [scene(0, 1, size=(8, 8))] * 2 + [scene(1, 100, size=(8, 8))] * 60)
    recipe = Images(v2.Resize((200, 200)), targets={"masks": Masks(INSTANCES, instances=True)})
    dataset = TFRecordShards(path, transform=recipe, batch_size=2, num_threads=16, read_ahead=40e6)
    batches = iter(dataset)
    next(batches)
    time.sleep(0.3)
    assert sum(rendered_bytes) <= 40e6
    assert [len(target["masks"]) for _, targets in batches for target in targets] == [100] * 60


def test_the_object_detection_apis_layout(shared_data):
    files = sorted((shared_data / "public" / "datumaro" / "tf_detection_api").glob("*.tfrecord"))
    targets = {"boxes": Boxes("image/object/bbox"), "labels": "image/object/class/label"}
    items = loaded(files, v2.Identity(), targets)
    assert [target["labels"].tolist() for _, target in items] == [[], [3, 4, 0], [4]]
    assert items[1][1]["boxes"].tolist() == [[0, 4, 4, 12], [0, 4, 4, 8], [2, 4, 6, 8]]
