"""The generators that a user's function holds are seeded for each record, and then restored."""

import functools
import random
import sys
import tempfile

import numpy as np
import pytest
import torch
from robots import FRONT, columns, in_order, rlds
from support import fork_code, numbered, plain, shards

from tfbridge import Loader
from tfbridge.batches.held_generators import find_generators

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:augment runs")

GLOBAL = np.random.default_rng(0)
THIS_MODULE = sys.modules[__name__]
KINDS = {
    "Generator": (np.random.default_rng, lambda generator: generator.random()),
    "RandomState": (np.random.RandomState, lambda generator: generator.normal()),
    "RandomState of PCG64": (
        lambda seed: np.random.RandomState(np.random.PCG64(seed)),
        lambda generator: generator.normal(),
    ),
    "Random": (random.Random, lambda generator: generator.gauss(0, 1)),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda generator: torch.rand((), generator=generator, dtype=torch.float64).item(),
    ),
}


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, 12)


@pytest.mark.parametrize("kind", KINDS)
def test_draws_depend_on_the_record_and_the_epoch_alone(data, forking, kind):
    create, draw = KINDS[kind]

    def two_epochs(generator, workers):
        loader = Loader(shards(data, transform=lambda _: draw(generator), batch_size=3), workers)
        return [value for _ in range(2) for batch in loader for value in batch.tolist()]

    generator = create(1)
    draws = two_epochs(generator, 0)
    assert len(set(draws)) == 24
    assert two_epochs(create(2), 2) == draws
    assert draw(generator) == draw(create(1))  # The loop may draw from it too.


def draw_from_global(_):
    return [GLOBAL.random() for _ in range(1)]


class Nested:
    def __init__(self, generator):
        self.steps = [{"noise": (generator,)}, self]

    def method(self, _):
        pass


class Slotted:
    __slots__ = ("empty", "generator")

    def __init__(self, generator):
        self.generator = generator


class Shared:
    generator = GLOBAL


class Inheriting(Shared):
    pass


class Naming:
    def __call__(self, example):
        return draw_from_global(example)


@pytest.mark.parametrize(
    "holder",
    [
        Nested(GLOBAL),
        Nested(GLOBAL).method,
        Slotted(GLOBAL),
        Inheriting(),
        Naming(),
        draw_from_global,
        lambda _: THIS_MODULE.GLOBAL.random(),
        lambda _, generator=GLOBAL: None,
        functools.partial(print, generator=GLOBAL),
        functools.partial(GLOBAL.normal, 0),
        functools.lru_cache(draw_from_global),
        torch.nn.Sequential(type("Step", (torch.nn.Module,), {"generator": GLOBAL})()),
    ],
)
def test_where_a_generator_is_found(holder):
    assert find_generators(holder) == [GLOBAL.bit_generator]


def test_what_is_left_alone():
    tempfile.mktemp()  # It now has its generator.
    held = [random.random, np.random.rand, torch.default_generator, random.SystemRandom()]
    assert find_generators(lambda _: (held, tempfile.mktemp())) == []


def test_a_global_of_the_main_script(data):
    code = """
        import random, sys
        from support import shards
        generator = random.Random()
        dataset = shards(sys.argv[1], transform=lambda _: generator.random())
        first = list(dataset)
        dataset.set_epoch(0)
        print(list(dataset) == first)
    """
    assert fork_code(code, data).stdout == "True\n"


def test_two_generators_draw_differently(data):
    first, second = random.Random(0), random.Random(0)
    draws = shards(data, transform=lambda _: {first.random(), second.random(), random.random()})
    assert {len(values) for values in draws} == {3}


def test_the_other_functions_of_a_user_are_seeded_too(data, tmp_path):
    robot = rlds(tmp_path.with_name(f"{tmp_path.name}-robot"))

    def results(generator):
        def draw(_):
            return generator.randrange(256)

        episode = columns(FRONT.partition("/")[2], number=draw)
        return plain(
            [
                shards(data, batch_size=6, collate_fn=draw),
                shards(data, batch_size=6).map_batches(draw),
                in_order(robot, episode=episode, augment=lambda image: image.rotate(draw(0))),
            ]
        )

    assert results(random.Random(1)) == results(random.Random(2))
