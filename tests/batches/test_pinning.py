"""Every kind of value is pinned and moved whole, by a `Loader` and by a DataLoader."""

import threading

import pytest
import torch
from prepared import image, prepare, sequence, tensor
from robots import rlds
from support import encoded, image_records, numbered, picture, plain, shards, write
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory
from torchvision import transforms as v1
from torchvision import tv_tensors

from tfbridge import Frames, ImageNet, Images, Loader, Ragged, TFDSDataset, TFRecordShards, VarLen
from tfbridge.batches.nesting import map_leaves
from tfbridge.batches.pinning import pinned


def grid():
    return torch.arange(120.0).view(2, 3, 4, 5)


DENSE = {
    "contiguous": grid,
    "channels last": lambda: grid().contiguous(memory_format=torch.channels_last),
    "transposed": lambda: grid().transpose(0, 3),
    "a row of a larger buffer": lambda: grid()[1],
    "scalar": lambda: torch.tensor(7),
    "empty": lambda: torch.empty(0, 3),
    "bfloat16": lambda: grid().bfloat16(),
}
KINDS = {
    **DENSE,
    "expanded": lambda: grid()[:, :1].expand(2, 3, 4, 5),
    "an expanded scalar": lambda: torch.tensor(True).expand(9),
    "overlapping windows": lambda: torch.arange(9).unfold(0, 4, 1),
    "a column of a larger buffer": lambda: grid()[..., 2],
    "a crop": lambda: grid()[..., 1:3, 1:4],
    "an expanded mask": lambda: tv_tensors.Mask(torch.arange(4).expand(3, 4)),
    "boxes": lambda: tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(5, 6)),
}


def tensors_in(batch):
    found = []
    map_leaves(found.append, batch)
    return found


def is_pinned(tensor):
    return tensor.is_pinned() or not tensor.numel()  # An empty one has no memory.


def assert_arrived(gpu, batch):
    """On a real GPU, where the tensors are. On the stand-in, how they got there."""
    tensors = tensors_in(batch)
    assert tensors
    if gpu is None:
        assert all(tensor.is_cuda for tensor in tensors)
        return
    assert len(gpu.copies) == len(tensors)
    assert all(
        transfer.is_pinned and transfer.bytes_spanned == transfer.num_bytes
        for transfer in gpu.copies
    )
    assert threading.get_ident() not in gpu.pinning_threads


def test_pytorch_alone_cannot_pin_an_expanded_tensor(gpu):
    with pytest.raises(RuntimeError, match="single memory location"):
        KINDS["expanded"]().pin_memory()


@pytest.mark.parametrize("kind", KINDS)
def test_a_pinned_tensor_has_the_same_values_and_class_and_no_spare_memory(gpu, kind):
    given = KINDS[kind]()
    found = pinned(given)
    assert is_pinned(found) and found.equal(given)
    assert (type(found), found.dtype, vars(found)) == (type(given), given.dtype, vars(given))
    assert found.untyped_storage().nbytes() == given.numel() * given.element_size()
    assert kind not in DENSE or found.stride() == given.stride()


@pytest.mark.parametrize("kind", KINDS)
def test_a_loader_moves_it_however_it_is_nested(gpu, tmp_path, kind):
    given, one = KINDS[kind](), torch.tensor([1])
    batch = {"alone": given, "in": [(given, b"kept")], "rows": Ragged([given], one)}
    dataset = shards(numbered(tmp_path, 1), batch_size=1, collate_fn=lambda _: batch)
    (found,) = Loader(dataset, device="cuda")
    assert_arrived(gpu, found)
    assert plain(found) == plain(batch)
    for moved in found["alone"], found["in"][0][0], found["rows"].values[0]:
        assert (type(moved), moved.dtype, vars(moved)) == (type(given), given.dtype, vars(given))


def awkward_rows(_):
    twos = torch.tensor(2).expand(2)
    values = torch.arange(3).expand(4, 3)
    listed = Ragged([KINDS["expanded"](), KINDS["a crop"]()] * 2, twos)
    return Ragged(values, twos), Ragged(Ragged(values, twos), torch.tensor([2])), listed


def varying(directory, **options):
    """TFDS images of varying size: alone, and in a list for each record."""
    features = {"one": image(-1, -1, 3), "many": sequence(image(-1, -1, 1)), "id": tensor("int32")}
    images = [encoded(picture(5 + n, 9 - n, n), "PNG") for n in range(4)]
    records = [{"one": image, "many": images[: n + 1], "id": n} for n, image in enumerate(images)]
    prepare(directory / "1.0.0", features, {"train": [records]})
    return TFDSDataset(directory / "1.0.0", as_supervised=False, batch_size=2, **options)


def photographs(directory, recipe, **options):
    path = write(directory / "f", image_records([encoded(picture(9 + n, 14)) for n in range(4)]))
    return TFRecordShards(path, transform=recipe, batch_size=3, backend="python", **options)


DATASETS = {
    "TFDS images of varying size": varying,
    "the same, cached": lambda d: varying(d, cache=1 << 20),
    "the same, through a transform": lambda d: varying(d, transform=dict),
    "the same, as a list of examples": lambda d: varying(d, collate_fn=list),
    "episodes": lambda d: TFDSDataset(rlds(d / "1.0.0"), as_supervised=False, batch_size=3),
    "frames": lambda d: Frames(rlds(d / "1.0.0"), batch_size=8),
    "ragged rows": lambda d: shards(numbered(d, 4), {"id": VarLen("int64")}, batch_size=2),
    "expanded ragged rows": lambda d: shards(numbered(d, 1), batch_size=1, collate_fn=awkward_rows),
    "channels last, with a mask": lambda d: photographs(
        d, ImageNet(size=8, channels_last=True), remainder="mask"
    ),
    "views of their own sizes": lambda d: photographs(
        d, Images([v1.ToTensor(), v1.CenterCrop(4)], channels_last=True), collate_fn=list
    ),
}
CASES = [*((name, 0) for name in DATASETS), ("TFDS images of varying size", 1), ("episodes", 1)]


@pytest.mark.parametrize(("name", "workers"), CASES)
def test_a_loader_pins_and_moves_every_batch(gpu, tmp_path, forking, name, workers):
    dataset = DATASETS[name](tmp_path)
    expected = plain(list(dataset))
    dataset.set_epoch(0)
    found = list(Loader(dataset, workers, "cuda"))
    assert_arrived(gpu, found)
    assert plain(found) == expected


@pytest.mark.filterwarnings("ignore:this pass repeats")
@pytest.mark.parametrize(("name", "workers"), CASES)
def test_a_dataloader_pins_every_batch(gpu, tmp_path, forking, name, workers):
    dataset = DATASETS[name](tmp_path)
    found = list(DataLoader(dataset, None, num_workers=workers, pin_memory=gpu is None))
    if gpu is not None:  # A DataLoader pins only where it sees a real GPU, with this function.
        found = pin_memory(found)
    assert {is_pinned(tensor) for tensor in tensors_in(found)} == {True}
    dataset.set_epoch(0)
    assert plain(found) == plain(list(dataset))
