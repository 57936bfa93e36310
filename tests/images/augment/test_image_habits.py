"""Edited steps, EXIF, deep images and JPEGs that were cut short."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import encoded, image_records, jpeg_kinds, picture, plain, write
from torchvision import transforms as v1
from torchvision.transforms import v2
from transforming import stored, theirs

from tfbridge import FeatureError, ImageNet, Images, TFRecordShards, decode_image

pytestmark = pytest.mark.filterwarnings("ignore:Images runs")

PHOTO = picture(24, 36)


def images_of(path, transform, **options):
    recipe = Images(transform, label_key=None)
    return [image for (image,) in TFRecordShards(path, transform=recipe, **options)]


def edited(step, **attributes):
    vars(step).update(attributes)
    return step


INVERTING = [(("Invert", 1.0, None), ("Equalize", 0.0, None))]


@pytest.mark.parametrize(
    "step",
    [
        edited(v2.AutoAugment(), _policies=INVERTING),
        edited(v1.AutoAugment(), policies=INVERTING),
        edited(v2.Pad(2), _fill={"others": 200}),
        edited(v2.Pad(2, fill=(1, 2, 3)), fill=200),
        edited(v2.RandomCrop((28, 40), 2), _fill={"others": 200}),
        edited(v2.RandomResizedCrop(9, (1, 1), (1.5, 1.5)), ratio=(1, 1)),
    ],
)
def test_an_edited_step_gives_what_torchvision_gives(tmp_path, step):
    files = [encoded(PHOTO, "PNG")]
    assert plain(images_of(stored(tmp_path, files), step)) == plain(theirs(files, step))


@pytest.mark.parametrize("kind", [v2.RandAugment, v2.TrivialAugmentWide, v2.AutoAugment])
@pytest.mark.parametrize("edit", ["none", "removed", "replaced", "borrowed"])
def test_a_policy_whose_table_was_edited_runs_in_python(monkeypatch, kind, edit):
    table = dict(kind._AUGMENTATION_SPACE)
    if edit == "removed":
        del table["Rotate"]
    elif edit != "none":
        table["Rotate"] = table["ShearX"] if edit == "borrowed" else (lambda *_: None, True)
    monkeypatch.setattr(kind, "_AUGMENTATION_SPACE", table)
    assert bool(Images(kind(fill=(9, 8, 7))).python_steps) == (edit != "none")


@pytest.mark.parametrize("cache", [None, 1 << 24])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("before", [[], [v1.CenterCrop((10, 20))]])
def test_exif_transpose(tmp_path, format, before, cache):
    files = [encoded(PHOTO, format)]
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files.append(encoded(PHOTO, format, exif=exif))
    transform = v1.Compose([*before, lambda image: ImageOps.exif_transpose(image)])
    found = images_of(stored(tmp_path, files), transform, cache=cache)
    assert plain(found) == plain(theirs(files, transform))
    assert len({str(plain(image)) for image in found}) == 8 or format == "TIFF"


def test_metadata_leaves_labels_kept_features_and_other_views_in_place(tmp_path):
    data = jpeg_kinds(PHOTO)["rotated by EXIF"]
    path = write(tmp_path / "f", [{**record, "id": 7} for record in image_records([data] * 2)])
    recipe = Images([ImageOps.exif_transpose, v1.PILToTensor()], keep=["id"])
    (((upright, stored_way), labels, kept),) = TFRecordShards(path, transform=recipe, batch_size=2)
    assert (upright.shape, stored_way.shape) == ((2, 3, 36, 24), (2, 3, 24, 36))
    assert (labels.tolist(), kept["id"].tolist()) == ([0, 1], [7, 7])


RAMP = np.tile(np.linspace(0, 65535, 64).astype(np.uint16), (8, 1))


@pytest.mark.parametrize("cache", [None, 1 << 24])
def test_16_bits_are_scaled(tmp_path, backend, cache):
    files = [encoded(Image.fromarray(RAMP), format) for format in ("PNG", "TIFF")]
    files.append(b"P5 64 8 65535\n" + RAMP.astype(">u2").tobytes())
    for image in images_of(stored(tmp_path, files), v1.PILToTensor(), backend=backend, cache=cache):
        assert image.tolist() == [(RAMP >> 8).tolist()] * 3


@pytest.mark.parametrize("samples", [RAMP.astype(np.int32), RAMP / np.float32(65535)])
def test_samples_whose_range_is_unknown_are_not_clipped(tmp_path, samples):
    data = encoded(Image.fromarray(samples), "TIFF")
    with pytest.raises(FeatureError, match=r"record 0 .*8-bit levels"):
        images_of(stored(tmp_path, [data]), v1.PILToTensor())
    kept = decode_image(data, channels=0, dtype="float32", like="pillow")
    assert np.array_equal(kept[..., 0], samples)


def test_pillows_values_are_not_clipped_either():
    with pytest.raises(FeatureError, match="8-bit levels"):
        decode_image(encoded(Image.fromarray(RAMP), "PNG"), like="pillow")


def cut_everywhere(whole):
    start = whole.index(b"\xff\xda") + 20
    return [
        whole[:size] + b"\xff\xd9" for size in np.linspace(start, len(whole) - 4, 60, dtype=int)
    ]


OTHER_WAYS = [{"backend": "python"}, {"cache": 1 << 24}, {"backend": "python", "cache": 1 << 24}]
CUT_KINDS = ["4:2:0", "4:4:4", "grey", "restart markers", "CMYK"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "others"),
    [
        *(pytest.param(kind, OTHER_WAYS, id=kind) for kind in CUT_KINDS),
        pytest.param("4:2:0", [{"backend": "tensorflow"}], marks=pytest.mark.tensorflow),
    ],
)
@pytest.mark.parametrize(
    "recipe",
    [Images(v1.RandomResizedCrop(8, (0.05, 0.4))), ImageNet(train=True, size=8, dtype="uint8")],
)
def test_a_cut_jpeg_has_one_fate(tmp_path, kind, others, recipe):
    whole = jpeg_kinds(picture(96, 64))[kind]
    cut = write(tmp_path / "cut", image_records(cut_everywhere(whole)))
    intact = write(tmp_path / "intact", image_records([whole] * 60))

    def served(path, **options):
        options.update(on_error="skip", max_skipped=60, remainder="uneven")
        dataset = TFRecordShards(path, transform=recipe, **options)
        return {int(label): image for image, label in dataset}

    expected, right = served(cut, backend="numba"), served(intact)
    assert 5 < len(expected) < 55
    assert all(torch.equal(image, right[label]) for label, image in expected.items())
    for options in others:
        assert plain(served(cut, **options)) == plain(expected), options
