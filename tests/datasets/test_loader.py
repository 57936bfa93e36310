import pytest
import torch
from support import encoded, ids, image_records, numbered, picture, run_code, shards, write

from tfbridge import ImageNet, Loader, TFRecordShards, create_dataset


@pytest.fixture
def dataset(tmp_path):
    return shards(numbered(tmp_path, 10), batch_size=4, shuffle=True)


@pytest.fixture
def orders(dataset, tmp_path):
    reference, orders = shards(tmp_path, batch_size=4, shuffle=True), []
    for epoch in range(4):
        reference.set_epoch(epoch)
        orders.append(ids(reference))
    return orders


@pytest.mark.parametrize("workers", [0, 2])
def test_the_epoch_moves_on_with_its_last_batch(dataset, orders, workers):
    loader = Loader(dataset, workers)
    assert len(loader) == 3
    assert [(loader.epoch, loader.step) for _ in loader] == [(0, 1), (0, 2), (1, 0)]
    assert [ids(loader), ids(loader)] == orders[1:3]


@pytest.mark.slow
def test_spawned_workers(dataset, orders, tmp_path):
    code = """
        import multiprocessing, sys, tfbridge
        from support import ids, shards
        multiprocessing.set_start_method("spawn")
        print(ids(tfbridge.Loader(shards(sys.argv[1], batch_size=4, shuffle=True), 1)))
    """
    assert run_code(code, tmp_path).stdout == f"{orders[0]}\n"


def test_a_pass_after_a_peek_starts_again(dataset, orders):
    loader = Loader(dataset)
    next(iter(loader))
    assert (loader.epoch, loader.step) == (0, 1)
    assert ids(loader) == orders[0]


def test_set_epoch_on_the_loader_or_its_dataset(dataset, orders):
    loader = Loader(dataset)
    loader.set_epoch(3)
    assert ids(loader) == orders[3]
    dataset.set_epoch(1)
    assert ids(loader) == orders[1]


def test_the_epoch_can_be_set_through_the_sampler_and_after_iter(dataset, orders):
    loader = Loader(dataset)
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    assert ids(batches) == orders[2]


def test_a_peek_inside_the_loop_does_not_lose_the_place(dataset, orders):
    loader, seen = Loader(dataset), []
    for batch in loader:
        seen.append((ids([batch]), loader.epoch, loader.step))
        next(iter(loader))
    assert seen == [(orders[0][:4], 0, 1), (orders[0][4:8], 0, 2), (orders[0][8:], 1, 0)]


def test_bad_arguments(dataset, tmp_path):
    with pytest.raises(ValueError, match="batch_size set"):
        Loader(shards(tmp_path))
    with pytest.raises(ValueError, match="'gpu' is not a device"):
        Loader(dataset, device="gpu")
    with pytest.raises(ValueError, match="'cuda:99' does not exist"):
        Loader(dataset, device="cuda:99")


def test_create_dataset(tmp_path):
    write(tmp_path / "f", image_records([encoded(picture(30, 40, n)) for n in range(9)]))
    (images, labels), _ = create_dataset(tmp_path, 4, "darknet", validation=True)
    recipe = ImageNet("darknet", layout="HWC")
    assert images.equal(next(iter(TFRecordShards(tmp_path, transform=recipe, batch_size=4)))[0])
    assert labels.equal(torch.eye(1000)[:4])

    training = create_dataset(tmp_path, 8)
    (first,), (second,) = training, training
    assert (first[0].shape, first[0].dtype) == ((8, 224, 224, 3), torch.float32)
    assert not first[1].equal(second[1])
