import dataclasses
import gc
import threading
from collections import namedtuple

import pytest
import torch
from support import ids, numbered, shards

from tfbridge import Loader, VarLen

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, 12)


def assert_nested_structures_move(data, device):
    from torchvision import tv_tensors

    def collate(examples):
        boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(2, 3))
        return Pair(
            torch.utils.data.default_collate(examples),
            [(boxes, b"kept"), Record(torch.ones(1)), torch.nn.Linear(1, 1), None],
        )

    features = {"id": VarLen("int64")}
    dataset = shards(data, features, collate_fn=collate, batch_size=12, remainder="mask")
    ((pair, valid),) = Loader(dataset, device=device)
    ragged, ((boxes, name), record, module, nothing) = pair.first["id"], pair.second
    tensors = valid, ragged.values, ragged.lengths, boxes, record.tensor, module.weight
    assert {tensor.device.type for tensor in tensors} == {device}
    assert (type(boxes), boxes.canvas_size) == (tv_tensors.BoundingBoxes, (2, 3))
    assert (name, nothing) == (b"kept", None)


def test_nested_structures_move(data, device):
    assert_nested_structures_move(data, "meta" if device == "cpu" else device)


def test_one_batch_is_ahead_but_not_counted(data, device):
    drawn = []

    def note(example):
        drawn.append(threading.get_ident())
        return example

    loader = Loader(shards(data, transform=note, batch_size=3), device=device)
    progress = [(ids([batch])[0], len(drawn), loader.state_dict()["position"]) for batch in loader]
    assert progress == [(0, 6, 3), (3, 9, 6), (6, 12, 9), (9, 12, 0)]
    assert set(drawn) == {threading.get_ident()}


@pytest.mark.cuda
def test_a_slow_consumer_on_its_own_stream_sees_each_batch_whole(tmp_path):
    def large(example):
        return example["id"].float().expand(1 << 22)

    loader = Loader(shards(numbered(tmp_path, 64), transform=large, batch_size=1), device="cuda")
    bounds = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in loader:
            torch.cuda._sleep(50_000_000)  # The loop runs far ahead of its kernels.
            bounds.append(torch.stack(batch.aminmax()))
        assert torch.stack(bounds).tolist() == [[number, number] for number in range(64)]


@pytest.mark.cuda
def test_a_forked_worker_leaves_the_garbage_of_earlier_batches_alone(data, forking):
    gc.disable()
    try:
        cycle = list(Loader(shards(data, batch_size=4), device="cuda"))
        cycle.append(cycle)
        del cycle
        collecting = shards(
            data, transform=lambda example: (gc.collect(), example)[1], batch_size=4
        )
        assert ids(Loader(collecting, 1)) == list(range(12))
    finally:
        gc.enable()


@pytest.mark.cuda
@pytest.mark.parametrize("is_inside_loop", [False, True], ids=["before the loop", "inside it"])
def test_a_cuda_graph_is_captured_as_the_manual_says(tmp_path, is_inside_loop):
    def growing(example):  # So that the helper thread has new memory to allocate for each batch.
        return example["id"].float().expand((1 + int(example["id"])) << 20)

    loader = Loader(shards(numbered(tmp_path, 8), transform=growing, batch_size=1), device="cuda")
    static = next(iter(loader))[:, :4].clone()
    static.mul(2)  # The warm-up that PyTorch asks for.
    graph, found = torch.cuda.CUDAGraph(), []
    if not is_inside_loop:
        with torch.cuda.graph(graph):
            doubled = static.mul(2)
    for step, batch in enumerate(loader):
        if is_inside_loop and step == 2:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                doubled = static.mul(2)
        if step >= 2:
            static.copy_(batch[:, :4])
            graph.replay()
            found.append(doubled.mean().item())
    assert found == [2 * number for number in range(2, 8)]


def test_a_peek_leaves_no_thread_that_could_disturb_a_capture(data, gpu):
    loader, before = Loader(shards(data, batch_size=2), device="cuda"), set(threading.enumerate())
    assert ids([next(iter(loader))]) == [0, 1]
    assert set(threading.enumerate()) <= before
    assert ids(loader) == list(range(12))
