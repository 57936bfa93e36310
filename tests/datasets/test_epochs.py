"""Each pass is a new epoch, in every form of loader, and a peek changes nothing."""

import copy
import functools
import gc
import itertools
import pickle
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import epoch_steps, ids, numbered, shards
from torch.utils.data import DataLoader, IterableDataset

from tfbridge import Loader, Mix

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

BATCH = 4
SIZE = 96  # Two workers get whole batches of it.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("data"), 50, SIZE - 50)


@functools.cache
def order_of(data, epoch):
    return list(itertools.chain(*epoch_steps(data, epoch, batch_size=BATCH)))


def epoch_of(data, batches):
    """The epoch that these batches start. Workers that batch for themselves interleave it."""
    found = ids(batches)
    reach = -(-len(found) // (2 * BATCH)) * 2 * BATCH
    (epoch,) = (n for n in range(12) if starts(order_of(data, n), found, reach))
    return epoch


def starts(order, found, reach):
    interleaved = [
        order[at + worker : at + 8 : 2] for at in range(0, reach, 8) for worker in (0, 1)
    ]
    return found in (order[: len(found)], list(itertools.chain(*interleaved))[: len(found)])


def fast(data, **options):
    return DataLoader(shards(data, batch_size=BATCH, shuffle=True), None, **options)


def familiar(data, **options):
    return DataLoader(shards(data, shuffle=True), BATCH, **options)


FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}
FORMS = {
    "dataset": lambda data: shards(data, batch_size=BATCH, shuffle=True),
    "Loader": lambda data: Loader(shards(data, batch_size=BATCH, shuffle=True)),
    "fast": fast,
    "familiar": familiar,
    "fast, workers": functools.partial(fast, **FORKED),
    "familiar, workers": functools.partial(familiar, **FORKED),
    "fast, persistent": functools.partial(fast, **FORKED, persistent_workers=True),
    "familiar, persistent": functools.partial(familiar, **FORKED, persistent_workers=True),
}


def play(data, loader, script):
    """Run a script of passes, and return the epoch of each that drew anything."""
    epochs = []
    for action in script.split():
        if action.isdigit():
            getattr(loader, "dataset", loader).set_epoch(int(action))
        elif action == "iter":
            iter(loader)
        else:
            steps = {"full": None, "peek": 1, "break": 2}[action]
            epochs.append(epoch_of(data, list(itertools.islice(loader, steps))))
    return epochs


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("script", "epochs"),
    [
        ("full break iter full peek full", [0, 1, 2, 3, 3]),
        ("peek peek peek full", [0, 0, 1, 2]),
        ("peek 7 peek full break 2 2 full 2 break full", [0, 7, 7, 8, 2, 2, 3]),
    ],
)
def test_the_table(data, form, script, epochs):
    assert play(data, FORMS[form](data), script) == epochs


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_spawned_workers(data, persistent):
    options = {"multiprocessing_context": "spawn", "persistent_workers": persistent}
    assert play(data, fast(data, num_workers=1, **options), "peek break full") == [0, 0, 1]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("batch_size", [48, 96])
def test_a_peek_does_not_count_though_workers_prefetch_the_whole_epoch(
    data, batch_size, persistent
):
    dataset = shards(data, batch_size=batch_size, shuffle=True)
    loader = DataLoader(dataset, None, **FORKED, persistent_workers=persistent)
    next(iter(loader))
    assert [ids(loader), ids(loader)] == [order_of(data, 0), order_of(data, 1)]


@pytest.mark.parametrize("form", ["dataset", "Loader", "fast, workers", "fast, persistent"])
def test_a_loop_that_counts_its_steps_and_never_sees_the_end(data, form):
    loader = FORMS[form](data)
    passes = [list(itertools.islice(loader, len(loader))) for _ in range(3)]
    assert [epoch_of(data, batches) for batches in passes] == [0, 1, 2]


@pytest.mark.parametrize("form", ["dataset", "Loader", "fast, workers"])
def test_peeks_inside_the_loop_change_nothing(data, form):
    loader = FORMS[form](data)
    for step, _ in enumerate(loader):
        if step < 4:
            next(iter(loader))
    assert play(data, loader, "full") == [1]


@pytest.mark.parametrize("form", ["dataset", "Loader", "fast, workers"])
def test_a_peek_whose_iterator_is_kept(data, form):
    loader = FORMS[form](data)
    kept = iter(loader)
    next(kept)
    assert play(data, loader, "full full") == [0, 1]


@pytest.mark.parametrize("wrap", [Loader, lambda dataset: DataLoader(dataset, None, **FORKED)])
def test_a_new_loader_in_each_epoch(data, wrap):
    dataset = shards(data, batch_size=BATCH, shuffle=True)
    assert [ids(wrap(dataset)) for _ in range(3)] == [order_of(data, n) for n in range(3)]


def test_set_epoch_after_iter_is_for_the_next_pass(data):
    loader = fast(data, **FORKED, persistent_workers=True)
    batches = iter(loader)
    loader.dataset.set_epoch(5)
    assert [ids(batches), ids(loader)] == [order_of(data, 0), order_of(data, 5)]


def test_another_loader_in_the_process_moves_nothing(data):
    dataset = shards(data, batch_size=BATCH, shuffle=True)
    assert ids(fast(data, **FORKED)) == ids(dataset) == order_of(data, 0)


class Wrapper(IterableDataset):
    def __init__(self, dataset, epochs):
        self.dataset, self.epochs = dataset, epochs

    def __iter__(self):
        for epoch in self.epochs:
            if epoch is not None:
                self.dataset.set_epoch(epoch)
            yield from self.dataset


@pytest.mark.parametrize("options", [{}, FORKED, {**FORKED, "persistent_workers": True}])
@pytest.mark.parametrize(("asked", "epochs"), [([None] * 2, [0, 1, 2, 3]), ([6, 3], [6, 3, 6, 3])])
def test_a_users_dataset_that_goes_through_ours_several_times(data, options, asked, epochs):
    dataset = shards(data, batch_size=BATCH, shuffle=True)
    loader = DataLoader(Wrapper(dataset, asked), None, **options)
    assert ids(loader) + ids(loader) == [n for epoch in epochs for n in order_of(data, epoch)]


def test_copies_samplings_and_mixes_go_on_by_themselves(data):
    dataset = shards(data, batch_size=BATCH, shuffle=True)
    list(dataset)
    for other in (
        copy.deepcopy(dataset),
        pickle.loads(pickle.dumps(dataset)),
        dataset.select(range(SIZE)),
    ):
        assert play(data, other, "full full") == [1, 2]
    assert play(data, dataset, "full") == [1]
    mix = Mix([shards(data)], [1], batch_size=BATCH)
    assert ids(mix) != ids(mix)


def test_unshuffled_data_starts_at_its_first_record(data):
    loader = Loader(shards(data, batch_size=BATCH))
    for _ in range(3):
        assert ids(itertools.islice(loader, 2)) == list(range(8))


def test_the_thread_that_answers_workers_ends_with_their_iterator(data):
    gc.collect()
    before = set(threading.enumerate())
    batches = iter(fast(data, **FORKED))
    (link,) = (thread for thread in set(threading.enumerate()) - before if "link" in thread.name)
    del batches
    link.join(60)
    assert not link.is_alive()


@pytest.mark.parametrize("steps", [3, SIZE // BATCH - 1])
def test_a_peek_keeps_a_loaded_position(data, steps):
    first, resumed = FORMS["Loader"](data), FORMS["Loader"](data)
    seen = ids(itertools.islice(first, steps))
    resumed.load_state_dict(first.state_dict())
    next(iter(resumed))
    resumed.set_epoch(resumed.epoch)
    assert seen + ids(resumed) == order_of(data, 0)
    assert ids(resumed) == order_of(data, 1)


def test_set_epoch_on_the_one_step_that_a_resumed_epoch_had_left(data):
    loader = FORMS["Loader"](data)
    loader.load_state_dict({**loader.state_dict(), "position": SIZE - BATCH})
    kept = iter(loader)  # As Lightning keeps it.
    next(kept)
    loader.set_epoch(1)
    assert ids(loader) == order_of(data, 1)


def test_a_state_saved_after_a_peek_inside_the_loop_is_the_loops(data):
    loader = FORMS["Loader"](data)
    for step, _ in enumerate(itertools.islice(loader, 4), 1):
        next(iter(loader))
        state = loader.state_dict()
        assert (state["epoch"], state["position"]) == (0, step * BATCH)


def test_a_dataset_and_a_loader_as_version_0_1_pickled_them(data):
    loader = FORMS["Loader"](data)
    loader.dataset.set_epoch(3)
    loader.load_state_dict({**loader.state_dict(), "position": 8})
    del loader.dataset._epochs, loader._next, loader._loaded, loader._num_jumps
    opened = pickle.loads(pickle.dumps(loader))
    assert ids(opened) == order_of(data, 3)[8:]
    assert ids(opened) == order_of(data, 4)


ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["full", "peek", "save", "load"])),
    st.tuples(st.just("break"), st.integers(2, 5)),
    st.tuples(st.just("set_epoch"), st.integers(0, 4)),
)


class Job:
    """Ranks that do everything together except peek, and a model of where they should be."""

    def __init__(self, data, world_size, form):
        options = {"batch_size": 5, "shuffle": True, "world_size": world_size, "num_threads": 1}
        datasets = [shards(data, rank=rank, **options) for rank in range(world_size)]
        self.loaders = [form(dataset) for dataset in datasets]
        self.can_resume = form is Loader
        self.epoch, self.used = 0, []  # Where the next pass starts, and what comes before that.
        self.place = 0, []  # Where a state that was saved now would resume.
        self.saved = None
        self.orders = {}  # The first global batch of each epoch.
        self.has_peeked = False

    def draw(self, steps=None):
        ranks = [list(itertools.islice(loader, steps)) for loader in self.loaders]
        assert len({len(batches) for batches in ranks}) == 1
        seen = self.used + [ids(batches) for batches in zip(*ranks)]
        flat = list(itertools.chain(*seen))
        is_finished = len(seen) == len(self.loaders[0])
        assert set(flat) == set(range(SIZE)) if is_finished else len(set(flat)) == len(flat)
        # An order comes again only with its epoch, which only set_epoch or a state brings back.
        assert self.orders.setdefault(self.epoch, seen[0]) == seen[0]
        assert len({tuple(first) for first in self.orders.values()}) == len(self.orders)
        self.place = (self.epoch + 1, []) if is_finished else (self.epoch, seen)
        self.epoch, self.used, self.has_peeked = self.epoch + 1, [], False

    def act(self, action, number=None):
        if action in ("full", "break"):
            self.draw(number)
        elif action == "peek" and not self.has_peeked:
            next(iter(self.loaders[-1]))
            self.has_peeked = True
        elif action == "set_epoch":
            for loader in self.loaders:
                loader.dataset.set_epoch(number)
            self.used = self.used if number == self.epoch else []
            self.epoch, self.place, self.has_peeked = number, None, False
        elif action == "save" and self.can_resume and self.place and not self.has_peeked:
            states = [loader.state_dict() for loader in self.loaders]
            assert states == states[:1] * len(states)
            self.saved = states[0], self.place
        elif action == "load" and self.saved:
            for loader in self.loaders:
                loader.load_state_dict(self.saved[0])
            self.epoch, self.used = self.place = self.saved[1]
            self.has_peeked = False


def run_job(data, world_size, form, actions):
    job = Job(data, world_size, form)
    for action in actions:
        job.act(*action)
    job.draw()


@pytest.mark.slow
@given(
    st.integers(1, 3),
    st.sampled_from([Loader, Loader, lambda dataset: DataLoader(dataset, None)]),
    st.lists(ACTIONS, min_size=4, max_size=12),
)
def test_any_sequence_in_which_one_rank_peeks(data, world_size, form, actions):
    run_job(data, world_size, form, actions)


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples // 25)
@given(st.integers(1, 3), st.booleans(), st.lists(ACTIONS, min_size=4, max_size=7))
def test_the_same_through_workers(data, world_size, persistent, actions):
    form = functools.partial(DataLoader, batch_size=None, **FORKED, persistent_workers=persistent)
    run_job(data, world_size, form, actions)
