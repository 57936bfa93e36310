import pytest
import torch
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


@pytest.mark.parametrize("options", FORMATS)
def test_normalising_there_differs_by_the_rounding_to_uint8(path, device, options):
    expected, labels = whole(path, train=True, **options)
    found, found_labels = whole(path, device, train=True, on_device="normalize", **options)
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    assert found_labels.equal(labels)
    limit = {"bfloat16": 2**-6, "uint8": 0}.get(options.get("dtype"), 0.501 / 57.12)
    assert (found.float() - expected.float()).abs().max() <= limit


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_truncated_image_names_its_record_after_a_resume(tmp_path, device, ending):
    images = [IMAGES[0]] * 7 + [IMAGES[0][:1200] + ending]
    recipe = ImageNet(size=8, on_device="normalize")
    path = write(tmp_path / "f", image_records(images))
    loader = Loader(TFRecordShards(path, transform=recipe, batch_size=2), device=device)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(CorruptRecordError, match=r"record 7 .*truncated"):
        list(loader)
    assert loader.step == 3


def test_a_batch_with_a_mask(tmp_path):
    path = write(tmp_path / "f", image_records([encoded(picture(50, 80), "PNG")]))
    recipe = ImageNet(size=37, on_device="normalize")
    dataset = TFRecordShards(path, transform=recipe, batch_size=2, remainder="mask")
    (((images, _), valid),) = Loader(dataset)
    assert images[valid].equal(whole(path, on_device="normalize")[0])


def test_unfinished_images_reach_nobody(path):
    recipe = ImageNet(on_device="normalize")
    with pytest.raises(ValueError, match=r"finished by tfbridge\.Loader"):
        list(TFRecordShards(path, transform=recipe, batch_size=2))
    with pytest.raises(ValueError, match=r"finished by tfbridge\.Loader"):
        IndexedShards(path, transform=recipe)
    with pytest.raises(ValueError, match="collate_fn would get"):
        TFRecordShards(path, transform=recipe, batch_size=2, collate_fn=torch.stack)


def test_the_removed_way_says_what_to_do():
    with pytest.raises(ValueError, match=r"has been removed.*Drop the argument"):
        ImageNet(on_device="decode")


def test_two_loaders_at_once_give_what_each_does_alone(tmp_path, device):
    images = [encoded(picture(60, 80, number)) for number in range(32)]
    recipe = ImageNet(size=32, on_device="normalize")
    loaders = []
    for name, half in ("first", images[:16]), ("second", images[16:]):
        path = write(tmp_path / name, image_records(half))
        loaders.append(Loader(TFRecordShards(path, transform=recipe, batch_size=4), device=device))
    alone = [[batch.cpu() for batch, _ in loader] for loader in loaders]
    together = zip(*[(first[0], second[0]) for first, second in zip(*loaders)])
    for found, expected in zip(together, alone):
        assert torch.cat(found).cpu().equal(torch.cat(expected))
