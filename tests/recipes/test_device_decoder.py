"""What `on_device="decode"` needs of torchvision, and how it keeps clear of nvJPEG's own stream."""

import sys
import threading

import pytest
import torch
import torchvision
from simulated_gpu import SimulatedGpu
from support import encoded, image_records, picture, write

from tfbridge import ImageNet, Loader, Mix, TFRecordShards
from tfbridge.vision import on_device

NO_NVJPEG = "decode_jpegs_cuda: torchvision not compiled with nvJPEG support"
decode_jpeg = torchvision.io.decode_jpeg


def dataset(directory, first=0, count=4, batch_size=2, side=16, on_device="decode"):
    images = [encoded(picture(2 * side, 2 * side, first + n)) for n in range(count)]
    path = write(directory / f"from-{first}", image_records(images))
    recipe = ImageNet(size=side, on_device=on_device)
    return TFRecordShards(path, transform=recipe, batch_size=batch_size)


def raising(error):
    def decode(*_):
        raise error

    return decode


def without_nvjpeg(data, mode, device):
    if torch.device(device).type == "cuda":
        raise RuntimeError(NO_NVJPEG)
    return decode_jpeg(data, mode, device)


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        raising(RuntimeError("Couldn't load the image extension. If you built torchvision")),
        raising(RuntimeError("decode_jpeg: torchvision not compiled with libjpeg support")),
        raising(AttributeError("'_OpNamespace' 'image' object has no attribute 'decode_jpeg'")),
    ],
    ids=["removed", "not loaded", "without libjpeg", "not loaded, in older releases"],
)
def test_a_torchvision_without_the_decoder_is_refused_at_once(tmp_path, monkeypatch, decoder):
    if decoder is None:
        monkeypatch.delattr(torchvision.io, "decode_jpeg")
    else:
        monkeypatch.setattr(torchvision.io, "decode_jpeg", decoder)
    with pytest.raises(ValueError, match='Use on_device="normalize"') as refusal:
        ImageNet(on_device="decode")
    assert f"torchvision {torchvision.__version__}" in str(refusal.value)
    assert "pip install torchvision" not in str(refusal.value)  # That would change nothing.


def test_the_advice_works_with_no_torchvision_at_all(tmp_path, monkeypatch, device):
    for name in "torchvision", "torchvision.io":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ValueError, match=r'pip install torchvision.*on_device="normalize"'):
        ImageNet(on_device="decode")
    batches = Loader(dataset(tmp_path, on_device="normalize"), device=device)
    assert [images.shape for images, _ in batches] == [(2, 3, 16, 16)] * 2


def test_a_build_without_nvjpeg_is_refused_by_a_loader_for_a_gpu(tmp_path, monkeypatch, gpu):
    monkeypatch.setattr(torchvision.io, "decode_jpeg", without_nvjpeg)
    decoding = dataset(tmp_path)
    member = TFRecordShards(tmp_path / "from-0", transform=ImageNet(on_device="decode"))
    for own in decoding, Mix([member], [1], batch_size=2):
        with pytest.raises(ValueError, match=r'nvJPEG support.*Use on_device="normalize"'):
            Loader(own, device="cuda")
    assert len(list(Loader(decoding, device="cpu"))) == 2
    assert len(list(Loader(dataset(tmp_path, 9, on_device="normalize"), device="cuda"))) == 2


def test_the_installed_build_is_judged_rightly_without_starting_cuda(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    was_started = torch.cuda.is_initialized()
    if torchvision.version.__dict__.get("cuda"):
        Loader(dataset(tmp_path), device="cuda")
    else:
        with pytest.raises(ValueError, match="nvJPEG support"):
            Loader(dataset(tmp_path), device="cuda")
    assert torch.cuda.is_initialized() == was_started


def test_no_other_batch_has_work_queued_while_one_is_decoded(tmp_path, monkeypatch):
    gpu, in_the_way, another_finished = SimulatedGpu(monkeypatch), [], threading.Event()
    monkeypatch.setattr(
        torchvision.io, "decode_jpeg", lambda data, mode, _: decode_jpeg(data, mode)
    )
    loaders = [Loader(dataset(tmp_path, first), device="cuda") for first in (0, 4)]
    decoded = on_device.decoded

    def slowly(*arguments):
        another_finished.clear()
        another_finished.wait(0.2)  # The other loader's chance to get in the way.
        in_the_way.append([own for own in gpu.queued if own != threading.get_ident()])
        another_finished.set()
        return decoded(*arguments)

    monkeypatch.setattr(on_device, "decoded", slowly)
    assert len(list(zip(*loaders))) == 2
    assert in_the_way == [[]] * 4


def test_a_refused_decode_is_waited_for_before_its_memory_is_used(monkeypatch):
    """torchvision raises without waiting for what nvJPEG has begun."""
    gpu = SimulatedGpu(monkeypatch)

    def begin_then_refuse(*_):
        gpu.queued.append("nvJPEG")
        raise RuntimeError("Failed to decode jpeg stream")

    monkeypatch.setattr(torchvision.io, "decode_jpeg", begin_then_refuse)
    source = on_device.SentImage(bytearray(encoded(picture(8, 8))), 8, 8)
    with pytest.warns(UserWarning, match="on the host"):
        (image,) = on_device.decoded([source], torch.device("cuda", 0))
    assert image.shape == (3, 8, 8) and "nvJPEG" not in gpu.queued


@pytest.mark.filterwarnings("error:decoding a JPEG on the host")
def test_two_loaders_at_once_give_what_each_does_alone(tmp_path, monkeypatch, device):
    count = 96 if device == "cuda" else 16
    loaders = [Loader(dataset(tmp_path, n, count, 8, 64), device=device) for n in (0, count)]
    alone = [[images.cpu() for images, _ in loader] for loader in loaders]
    blend = on_device._blend

    def late(*tensors):
        torch.cuda._sleep(10_000_000)  # Its inputs are then freed long before they are read.
        return blend(*tensors)

    if device == "cuda":
        monkeypatch.setattr(on_device, "_blend", late)
    together = zip(*[(one[0], other[0]) for one, other in zip(*loaders)])
    for found, expected in zip(together, alone):
        assert torch.cat(found).cpu().equal(torch.cat(expected))
