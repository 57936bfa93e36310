"""A Loader on a GPU sends `Images` as uint8 without being asked, and gives the same batches."""

import io
import logging

import pytest
import torch
import torchvision.transforms as v1
from support import encoded, image_records, picture, write
from torchvision.transforms import v2

from tfbridge import ImageNet, Images, Loader, Mix, TFRecordShards

SIDE = 128
BATCH = 8  # Its uint8 images are enough to be given reused memory.
UINT8_BYTES = BATCH * 3 * SIDE * SIDE
TRANSFORM = v1.Compose(
    [
        v1.RandomResizedCrop(SIDE),
        v1.ToTensor(),
        v1.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        v1.RandomErasing(0.5, value="random"),
    ]
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    images = [encoded(picture(60, 80, number)) for number in range(12 * BATCH)]
    return write(tmp_path_factory.mktemp("images") / "f", image_records(images))


def opened(path, recipe=None, batch_size=BATCH):
    return TFRecordShards(path, transform=recipe or Images(TRANSFORM), batch_size=batch_size)


def assert_same_as_on_the_host(make_dataset, workers=0, tolerance=0):
    # All are kept to the end, so a batch whose memory was reused too soon would differ.
    found = list(Loader(make_dataset(), workers, "cuda"))
    expected = list(Loader(make_dataset()))
    assert len(found) == len(expected) > 0
    for batch, host_batch in zip(found, expected):
        for tensor, host_tensor in zip(batch, host_batch):
            assert tensor.stride() == host_tensor.stride()
            torch.testing.assert_close(tensor.cpu(), host_tensor, rtol=0, atol=tolerance)


def largest_copy(gpu):
    return max(copy.num_bytes for copy in gpu.copies if copy.is_pinned)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "options", [{}, {"channels_last": True}, {"dtype": "bfloat16"}, {"dtype": "float16"}]
)
def test_the_values_are_those_of_the_host(path, gpu, options, workers):
    assert_same_as_on_the_host(lambda: opened(path, Images(TRANSFORM, **options)), workers)
    assert not gpu or largest_copy(gpu) == UINT8_BYTES


def test_a_mix_of_like_recipes_is_sent_as_uint8(path, gpu):
    def mix():
        datasets = [opened(path, batch_size=None) for _ in range(2)]
        return Mix(datasets, [1, 2], batch_size=BATCH)

    assert_same_as_on_the_host(mix)
    assert not gpu or largest_copy(gpu) == UINT8_BYTES


def test_a_mix_of_unlike_recipes_keeps_the_values_of_each(path, gpu):
    def mix():
        other = Images(v1.Compose([v1.RandomResizedCrop(SIDE), v1.ToTensor()]))
        datasets = [opened(path, recipe, None) for recipe in (Images(TRANSFORM), other)]
        return Mix(datasets, [1, 1], batch_size=BATCH)

    assert_same_as_on_the_host(mix)


def test_imagenet_is_not_rounded_to_uint8_unasked(path, gpu):
    assert_same_as_on_the_host(lambda: opened(path, ImageNet(train=True, size=SIDE)))
    assert not gpu or largest_copy(gpu) == 4 * UINT8_BYTES


def test_mixup_gets_finished_images_and_draws_as_on_the_host(path, gpu):
    mixup = v2.RandomChoice([v2.MixUp(num_classes=1000), v2.CutMix(num_classes=1000)])
    devices = []

    def mix_batch(batch):
        devices.append(batch[0].device.type)
        return mixup(*batch)

    assert_same_as_on_the_host(lambda: opened(path).map_batches(mix_batch), tolerance=1e-6)
    if gpu:
        assert largest_copy(gpu) == UINT8_BYTES
    else:
        assert devices == ["cuda"] * 12 + ["cpu"] * 12


@pytest.mark.cuda
@pytest.mark.parametrize(
    "change",
    [
        lambda images: torch.from_numpy(images.numpy() * 2),
        lambda images: images + torch.ones(3, 1, 1),
        lambda images: images + torch.randn_like(images),
    ],
)
def test_functions_that_were_written_for_the_host_give_what_they_do_there(path, change):
    assert_same_as_on_the_host(
        lambda: opened(path).map_batches(lambda batch: (change(batch[0]), batch[1]))
    )


@pytest.mark.parametrize("trouble", ["raises", "draws"])
def test_a_function_that_does_not_suit_the_gpu_goes_back_to_the_host(path, gpu, trouble, caplog):
    torch.cuda.init()
    calls = []

    def add_noise(batch):
        images, labels = batch
        calls.append(None)
        if len(calls) == 4 and trouble == "raises":
            raise TypeError("this needs NumPy")
        if len(calls) == 4:
            generator = torch.cuda.default_generators[0]
            torch.rand(1, generator=generator, device=generator.device)
        return images + torch.rand(()).item(), labels

    state = torch.cuda.default_generators[0].get_state()
    with caplog.at_level(logging.INFO, "tfbridge"):
        assert_same_as_on_the_host(lambda: opened(path).map_batches(add_noise))
    assert torch.cuda.default_generators[0].get_state().equal(state)
    assert len(calls) == 2 * 12 + 1
    assert "map_batches runs on the CPU" in caplog.text


def test_a_function_that_fails_anywhere_raises_its_own_error(path, gpu):
    with pytest.raises(ZeroDivisionError):
        list(Loader(opened(path).map_batches(lambda batch: 1 / 0), device="cuda"))


def test_a_state_resumes_on_either_device(path, gpu):
    loader = Loader(opened(path), device="cuda")
    batches = iter(loader)
    next(batches), next(batches)
    resumed = Loader(opened(path))
    resumed.load_state_dict(loader.state_dict())
    rest = list(zip(batches, resumed))
    assert len(rest) == 10
    assert all(found[0].cpu().equal(expected[0]) for found, expected in rest)


def test_images_are_decoded_into_a_few_pinned_buffers_and_not_copied_on_the_host(
    path, gpu, monkeypatch
):
    allocations = []

    def spy_on(allocate):
        def spy(*arguments, **options):
            tensor = allocate(*arguments, **options)
            if options.get("pin_memory") and tensor.numel() >= UINT8_BYTES:
                allocations.append(tensor.shape)
            return tensor

        return spy

    for name in "empty", "empty_strided":
        monkeypatch.setattr(torch, name, spy_on(getattr(torch, name)))
    dataset = TFRecordShards([path] * 4, transform=Images(TRANSFORM), batch_size=8, num_threads=1)
    assert sum(1 for _ in Loader(dataset, device="cuda")) == 48
    assert set(allocations) == {(UINT8_BYTES,)}  # A second copy would have the batch's shape.
    assert len(allocations) <= 12


def test_memory_is_given_up_only_when_its_copy_has_ended(path, monkeypatch):
    from simulated_gpu import SimulatedGpu

    from tfbridge.batches import devices

    gpu = SimulatedGpu(monkeypatch)
    send = devices._CudaTransfer.send
    unfinished = []

    def checked_send(*arguments):
        sent = send(*arguments)
        unfinished.extend(copy for copy in gpu.copies[gpu.num_ended_copies :] if copy.is_pinned)
        return sent

    monkeypatch.setattr(devices._CudaTransfer, "send", checked_send)
    assert len(list(Loader(opened(path), device="cuda"))) == 12
    assert gpu.num_ended_copies > 0
    assert all(copy.num_bytes < UINT8_BYTES for copy in unfinished)


@pytest.mark.cuda
def test_batches_are_whole_while_the_gpu_is_far_behind(path):
    expected = [images for images, _ in Loader(opened(path))]
    found = []
    for images, _ in Loader(opened(path), device="cuda"):
        torch.cuda._sleep(20_000_000)
        found.append(images.clone())
    assert torch.cat(found).cpu().equal(torch.cat(expected))


def test_a_loader_that_has_run_can_be_saved(path, gpu):
    loader = Loader(opened(path), device="cuda")
    list(loader)
    stored = io.BytesIO()
    torch.save(loader, stored)
    stored.seek(0)
    copy = torch.load(stored, weights_only=False)
    assert next(iter(copy))[0].equal(next(iter(loader))[0])
