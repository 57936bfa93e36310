import numpy as np
import pytest
import torch
from support import encoded, image_records, jpeg_kinds, one_crop, picture, write
from torch.utils.data import DataLoader

from tfbridge import FeatureError, ImageNet, TFRecordShards
from tfbridge.backends.selection import Backend
from tfbridge.images import scratch
from tfbridge.images.codecs.jpeg_kernels import decoder
from tfbridge.images.imagenet.protocols import CropSpec, PixelFormat, load_imagenet_kernels

IMAGES = [*jpeg_kinds(picture(90, 70)).values(), encoded(picture(50, 80), "PNG")]
BOX = {f"image/object/bbox/{side}": [0.5] for side in ("ymin", "xmin", "ymax", "xmax")}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "f", image_records(IMAGES))


def whole(path, backend="auto", **options):
    recipe = ImageNet(**{"size": 37, **options})
    (batch,) = TFRecordShards(path, transform=recipe, batch_size=100, backend=backend)
    return batch


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["resnet", "imagenet", "darknet"])
def test_evaluation_equals_the_stored_tensorflow_output(tmp_path, shared_data, backend, recipe):
    expected = np.load(shared_data / "imagenet" / "eval_expected.npz")
    records = (
        {
            "image/encoded": (shared_data / "imagenet" / "images" / name).read_bytes(),
            "image/class/label": number + 1,
        }
        for name, number in zip(expected["names"], expected["classes"])
    )
    path = write(tmp_path / "f", records)
    dataset = TFRecordShards(path, transform=ImageNet(recipe), batch_size=25, backend=backend)
    images, labels = zip(
        *((images[..., 5::17, 5::17].clone(), labels) for images, labels in dataset)
    )
    difference = np.abs(torch.cat(images).permute(0, 2, 3, 1).numpy() - expected[recipe])
    assert difference.max() <= (58e-5 if recipe == "imagenet" else 1e-5)
    assert torch.cat(labels).tolist() == expected["classes"].tolist()


def test_the_crop_sampler_gives_tensorflows_vectors(backend):
    for seeds, crop in {
        (0, 0): (18, 216, 305, 266),
        (1, 2): (56, 117, 289, 358),
        (42, 7): (68, 76, 304, 336),
        (-1, 2**40): (61, 19, 302, 313),
    }.items():
        pair, boxes = np.array(seeds).view(np.uint64), np.empty((0, 4), "f4")
        assert one_crop(load_imagenet_kernels(Backend(backend)), 375, 500, boxes, pair) == crop


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("dtype", ["float32", torch.float16, "bfloat16", np.uint8])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_the_backends_agree_bit_for_bit(path, train, dtype, layout):
    options = {"train": train, "dtype": dtype, "layout": layout}
    assert whole(path, "numba", **options)[0].equal(whole(path, "python", **options)[0])


@pytest.mark.parametrize("train", [False, True])
def test_the_backends_agree_on_images_a_few_pixels_wide(tmp_path, train):
    sizes = [(1, 1), (9, 1), (1, 9), (2, 2), (3, 2), (5, 3)] * 4
    path = write(tmp_path / "f", image_records([encoded(picture(*size)) for size in sizes]))
    assert whole(path, "numba", train=train)[0].equal(whole(path, "python", train=train)[0])


def test_layouts_and_dtypes_hold_the_same_image(path):
    images, labels = whole(path)
    assert (images.shape, images.dtype) == ((len(IMAGES), 3, 37, 37), torch.float32)
    assert images.is_contiguous()
    assert (labels.dtype, labels.tolist()) == (torch.int64, list(range(len(IMAGES))))
    assert whole(path, layout="HWC")[0].equal(images.permute(0, 2, 3, 1))

    channels_last, _ = whole(path, channels_last=True)
    assert channels_last.equal(images)
    assert channels_last.is_contiguous(memory_format=torch.channels_last)

    for dtype in torch.half, torch.bfloat16:
        narrow, _ = whole(path, dtype=dtype)
        assert narrow.dtype == dtype
        assert narrow.equal(images.to(dtype))
    levels, _ = whole(path, dtype="uint8")
    mean, std = (
        torch.tensor(values)[:, None, None] for values in (ImageNet().mean, ImageNet().std)
    )
    assert levels.dtype == torch.uint8
    assert (levels - (images * std + mean)).abs().max() <= 0.501


def test_stopping_the_decode_early_changes_no_pixel(tmp_path, monkeypatch):
    path = write(tmp_path / "f", image_records(IMAGES * 5))
    cases = [{"train": train, "size": size} for train in (False, True) for size in (1, 9, 37, 128)]
    early = [whole(path, **case)[0] for case in cases]
    monkeypatch.setattr(decoder, "read_sizes", lambda _, spans, __: np.zeros_like(spans))
    assert all(whole(path, **case)[0].equal(images) for case, images in zip(cases, early))


def test_an_image_larger_than_the_decoding_buffer(path, monkeypatch):
    expected, _ = whole(path)
    monkeypatch.setattr(scratch, "_SCRATCH_BYTES", 100)
    assert whole(path)[0].equal(expected)


def test_augmentation_depends_on_seed_epoch_and_record_alone(path):
    def by_label(epoch=0, **options):
        dataset = TFRecordShards(path, transform=ImageNet(train=True, size=16), **options)
        dataset.set_epoch(epoch)
        batches = dataset if "batch_size" in options else DataLoader(dataset, 4, num_workers=2)
        return {int(n): image.tolist() for batch in batches for image, n in zip(*batch)}

    expected = by_label(batch_size=100)
    assert by_label(batch_size=5, shuffle=True, num_threads=3) == by_label() == expected
    assert by_label(batch_size=2, rank=1, world_size=2).items() < expected.items()
    for other in by_label(1, batch_size=100), by_label(batch_size=100, seed=1):
        assert all(other[label] != expected[label] for label in expected)


def test_batches_that_are_kept_are_never_overwritten(tmp_path):
    path = write(tmp_path / "f", image_records([encoded(picture(40, 40, n)) for n in range(40)]))
    dataset = TFRecordShards(path, transform=ImageNet(), batch_size=2)
    copies = [images[1, 0].clone() for images, _ in dataset]
    for keep in (lambda images: images[1, 0]), (lambda images: images.numpy()[1, 0]):
        np.testing.assert_array_equal(np.stack([keep(images) for images, _ in dataset]), copies)


def test_other_keys_and_labels(tmp_path):
    path = write(tmp_path / "f", [{"jpeg": IMAGES[0], "class": label} for label in (2, 0)])
    options = {"image_key": "jpeg", "label_key": "class", "label_offset": 0, "num_classes": 3}
    assert whole(path, **options)[1].tolist() == [2, 0]
    assert whole(path, one_hot=True, **options)[1].equal(torch.eye(3)[[2, 0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image/class/label": 0}, "label from 1 to 1000, found 0. Set label_offset"),
        ({"image/class/label": 1001}, "label from 1 to 1000, found 1001"),
        ({"image/class/label": None}, "'image/class/label'.*absent"),
        ({"image/object/bbox/xmax": [40.0]}, "xmax'.*from 0 to 1, found 40"),
        ({"image/object/bbox/xmax": [np.nan]}, "xmax'.*found nan"),
        ({"image/object/bbox/ymax": [0.5, 0.6]}, "ymax'.*1 values.*found 2"),
    ],
)
def test_bad_annotations_name_their_record(tmp_path, change, message):
    good = {**image_records(IMAGES)[0], **BOX}
    path = write(tmp_path / "f", [good] * 17 + [{**good, **change}, good])
    with pytest.raises(FeatureError, match=f"record 17 .*{message}"):
        whole(path, train=True)
    if "image/class/label" not in change:
        assert len(whole(path, train=True, box_prefix=None)[0]) == 19


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preprocessing": "vgg"}, "'resnet', 'imagenet', 'darknet'"),
        ({"layout": "NCHW"}, "'CHW', 'HWC'"),
        ({"layout": "HWC", "channels_last": True}, "drop one"),
        ({"dtype": torch.float64}, "'float64' is not supported"),
        ({"size": (224, 224)}, "size must be an integer"),
        ({"size": 300, "short_side": 256}, "short_side must be at least 300"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ImageNet(**options)


@pytest.mark.parametrize(
    "change", [{"top": 1}, {"left": -1}, {"width": 9}, {"keep_top": 1}, {"keep_left": -1}]
)
def test_the_kernel_refuses_a_view_outside_the_image(change):
    form = PixelFormat(8, True, "float32", np.zeros(3, "f4"), np.ones(3, "f4"))
    view = np.array(CropSpec(0, 0, 8, 8, False, 8, 8, 0, 0)._replace(**change))
    with pytest.raises(IndexError, match="does not fit"):
        load_imagenet_kernels(Backend("numba")).render(
            np.zeros((8, 8, 4), "u1"), view, form, np.empty((3, 8, 8), "f4")
        )
