import copy
import itertools
import json
import time
from pathlib import Path

import pytest
from support import drained, epoch_steps, ids, numbered, shards, torchrun
from torchdata.stateful_dataloader import StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, 10, 8)


def new_loader(data, fast=True, workers=0, persistent=False, state=None, **options):
    dataset = shards(data, batch_size=4 if fast else None, shuffle=True, **options)
    size = None if fast else 4
    loader = StatefulDataLoader(dataset, size, num_workers=workers, persistent_workers=persistent)
    if state:
        loader.load_state_dict(state)
    return loader


def checkpoints(loader, first_epoch):
    """Yield each batch with a checkpoint after it, and None with one after each epoch's loop."""
    for epoch in range(first_epoch, 3):
        loader.dataset.set_epoch(epoch)
        for batch in loader:
            yield ids([batch]), epoch, copy.deepcopy(loader.state_dict())
        yield None, epoch + 1, copy.deepcopy(loader.state_dict())


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_every_checkpoint_continues_the_stream_twice(data, fast, workers, persistent):
    def run(epoch=0, state=None):
        return list(checkpoints(new_loader(data, fast, workers, persistent, state), epoch))

    def batches(entries):
        return [batch for batch, _, _ in entries if batch]

    unbroken = run()
    assert sorted(n for batch in batches(unbroken) for n in batch) == sorted([*range(18)] * 3)
    for number, (_, epoch, state) in enumerate(unbroken[: len(unbroken) // 3 + 2]):
        resumed = run(epoch, state)
        assert batches(resumed) == batches(unbroken[number + 1 :])
        assert batches(run(*resumed[0][1:])) == batches(resumed[1:])


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_without_set_epoch_a_state_holds_the_run_and_survives_a_peek(data, workers, persistent):
    def new(state=None):
        return new_loader(data, True, workers, persistent, state)

    epochs = [list(itertools.chain(*epoch_steps(data, e, batch_size=4))) for e in range(4)]
    loader = new()
    assert ids(loader) == epochs[0]
    states = [copy.deepcopy(loader.state_dict()) for _ in loader]
    after_loop = loader.state_dict()
    resumed = new(states[1])
    assert [ids(resumed), ids(resumed)] == [epochs[1][8:], epochs[2]]
    peeked = new(states[1])
    next(iter(peeked))
    assert [ids(peeked), ids(peeked)] == [epochs[1][8:], epochs[2]]
    resumed = new(after_loop)
    assert [ids(resumed), ids(resumed)] == epochs[2:]


def test_an_ended_state_when_workers_are_reset_before_they_fetch(data, monkeypatch):
    loader = new_loader(data, workers=2, persistent=True)
    list(loader)
    state = loader.state_dict()
    expected = [ids(loader), ids(loader)]
    kind = type(loader._iterator)
    reset = kind._reset

    def late_reset(*arguments, **options):
        time.sleep(1)  # The workers load their states before the first pass has requests.
        reset(*arguments, **options)

    monkeypatch.setattr(kind, "_reset", late_reset)
    monkeypatch.setattr("tfbridge.distributed.epoch_counter._Workers.watch", lambda _: None)
    resumed = new_loader(data, workers=2, persistent=True, state=state)
    assert [ids(resumed), ids(resumed)] == expected


@pytest.fixture
def state(data):
    loader = new_loader(data)
    loader.dataset.set_epoch(2)
    next(iter(loader))
    return loader.state_dict()


def test_the_state_knows_its_epoch(data, state):
    steps = [ids([batch]) for batch in new_loader(data, state=state)]
    assert steps == epoch_steps(data, 2, batch_size=4)[1:]


def test_setting_another_epoch_over_a_state_is_an_error(data, state):
    loader = new_loader(data, state=state)
    loader.dataset.set_epoch(3)
    with pytest.raises(ValueError, match="Resume the loop at epoch 2"):
        drained(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seed": 1}, "seed=0"), ({"rank": 0, "world_size": 2}, r"world_size=1.*tfbridge\.Loader")],
)
def test_a_state_from_another_setup_is_refused(data, state, options, message):
    with pytest.raises(ValueError, match=message):
        drained(new_loader(data, state=state, **options))


def test_on_two_processes(tmp_path_factory):
    data, output = numbered(tmp_path_factory.mktemp("data"), 53), tmp_path_factory.mktemp("output")
    torchrun(2, Path(__file__).parent / "jobs" / "stateful_job.py", data, output)
    for rank in range(2):
        expected = epoch_steps(data, 1, batch_size=4, rank=rank, world_size=2)
        assert json.loads((output / f"rank-{rank}").read_text()) == expected
