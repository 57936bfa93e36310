import sys

import pytest
import torch
import torchvision
from support import encoded, image_records, jpeg_kinds, picture, write

from tfbridge import CorruptRecordError, ImageNet, IndexedShards, Loader, TFRecordShards

IMAGES = [
    *jpeg_kinds(picture(90, 70)).values(),
    encoded(picture(50, 80), "PNG"),
    encoded(picture(1, 1)),
]
FORMATS = [
    {},
    {"layout": "HWC", "one_hot": True},
    {"channels_last": True, "dtype": "bfloat16"},
    {"dtype": "uint8"},
]


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "f", image_records(IMAGES))


def whole(path, device=None, workers=0, **options):
    dataset = TFRecordShards(path, transform=ImageNet(**{"size": 37, **options}), batch_size=200)
    ((images, labels),) = Loader(dataset, workers, device)
    assert images.device.type == labels.device.type == (device or "cpu")
    return images.cpu(), labels.cpu()


def refuse_everything(*_):
    raise RuntimeError("unsupported")


@pytest.mark.parametrize("options", FORMATS)
def test_normalising_there_differs_by_the_rounding_to_uint8(path, device, options):
    expected, labels = whole(path, train=True, **options)
    found, found_labels = whole(path, device, train=True, on_device="normalize", **options)
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert found_labels.equal(labels)
    limit = {"bfloat16": 2**-6, "uint8": 0}.get(options.get("dtype"), 0.501 / 57.12)
    assert (found.float() - expected.float()).abs().max() <= limit


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("options", FORMATS)
def test_from_the_same_pixels_the_result_is_the_same(path, device, monkeypatch, train, options):
    monkeypatch.setattr(torchvision.io, "decode_jpeg", refuse_everything)
    expected, labels = whole(path, train=train, **options)
    with pytest.warns(UserWarning, match="on the host, which is slow.*unsupported"):
        found, found_labels = whole(path, device, train=train, on_device="decode", **options)
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert found.equal(expected)
    assert found_labels.equal(labels)


def levels_apart(path, device, **options):
    found, _ = whole(path, device, dtype="uint8", on_device="decode", **options)
    expected, _ = whole(path, dtype="uint8", **options)
    return (found.float() - expected).abs().mean((1, 2, 3))


@pytest.mark.parametrize("workers", [0, 1])
def test_decoding_there_is_close(path, device, workers):
    apart = levels_apart(path, device, train=True, workers=workers)
    assert 0 < apart[0] <= apart.max() < 8


def test_decoding_real_images_there_is_close(tmp_path, shared_data, device):
    images = [path.read_bytes() for path in sorted((shared_data / "imagenet/images").iterdir())]
    apart = levels_apart(write(tmp_path / "f", image_records(images)), device, size=224)
    assert 0 < apart.mean() < 1.5


@pytest.mark.filterwarnings("ignore:decoding a JPEG on the host")
def test_one_refused_image_falls_back_alone(tmp_path, device, monkeypatch):
    images, decode = [encoded(picture(60, 60, n)) for n in range(3)], torchvision.io.decode_jpeg

    def refuse_the_second(data, *options):
        members = data if isinstance(data, list) else [data]
        is_refused = any(bytes(member.numpy()) == images[1] for member in members)
        return (refuse_everything if is_refused else decode)(data, *options)

    monkeypatch.setattr(torchvision.io, "decode_jpeg", refuse_the_second)
    apart = levels_apart(write(tmp_path / "f", image_records(images)), device)
    assert (apart > 0).tolist() == [True, False, True]


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_truncated_image_names_its_record_after_a_resume(tmp_path, device, ending):
    images = [IMAGES[0]] * 7 + [IMAGES[0][:1200] + ending]
    recipe = ImageNet(size=8, on_device="decode")
    path = write(tmp_path / "f", image_records(images))
    loader = Loader(TFRecordShards(path, transform=recipe, batch_size=2), device=device)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(CorruptRecordError, match=r"record 7 .*truncated"):
        list(loader)
    assert loader.step == 3


def test_a_batch_without_jpegs_and_with_a_mask(tmp_path):
    path = write(tmp_path / "f", image_records([encoded(picture(50, 80), "PNG")]))
    recipe = ImageNet(size=37, on_device="decode")
    dataset = TFRecordShards(path, transform=recipe, batch_size=2, remainder="mask")
    (((images, _), valid),) = Loader(dataset)
    assert images[valid].equal(whole(path)[0])


def test_unfinished_images_reach_nobody(path):
    recipe = ImageNet(on_device="normalize")
    with pytest.raises(ValueError, match=r"finished by tfbridge\.Loader"):
        list(TFRecordShards(path, transform=recipe, batch_size=2))
    with pytest.raises(ValueError, match=r"finished by tfbridge\.Loader"):
        IndexedShards(path, transform=recipe)
    with pytest.raises(ValueError, match="collate_fn would get"):
        TFRecordShards(path, transform=recipe, batch_size=2, collate_fn=torch.stack)


def test_a_missing_torchvision_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ValueError, match="pip install torchvision"):
        ImageNet(on_device="decode")


@pytest.mark.parametrize("kind", ["4:2:0", "4:4:4", "grey", "progressive", "restart markers"])
@pytest.mark.parametrize("kept", [0.3, 0.9])
def test_truncation_is_noticed_though_the_devices_decoder_hides_it(
    tmp_path, device, monkeypatch, kind, kept
):
    """nvJPEG gives a whole image, and no error, if the data ends with its usual marker."""
    jpeg = jpeg_kinds(picture(300, 200))[kind]
    images = [encoded(picture(9, 9), "PNG"), jpeg, jpeg[: int(kept * len(jpeg))] + b"\xff\xd9"]
    made_up = torch.zeros(3, 300, 200, dtype=torch.uint8, device=device)
    monkeypatch.setattr(torchvision.io, "decode_jpeg", lambda data, *_: [made_up] * len(data))
    with pytest.raises(CorruptRecordError, match=r"record 2 .*truncated"):
        whole(write(tmp_path / "f", image_records(images)), device, on_device="decode")
