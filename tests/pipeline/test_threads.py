"""How many threads a rank runs, and what `rank_info` says of them."""

import copy
import pickle
from unittest import mock

import pytest
import torch.distributed as dist
from released import FIXTURES
from robots import rlds
from simulated_host import Host
from support import encoded, image_records, numbered, picture, shards, write
from torch.utils.data import DataLoader

from tfbridge import Frames, ImageNet, Loader, Mix, TFRecordShards
from tfbridge.distributed.topology import RankInfo
from tfbridge.host import prefetch

EXPORTED = {"RANK": 11, "WORLD_SIZE": 16, "LOCAL_RANK": 3}
TORCHRUN = {**EXPORTED, "LOCAL_WORLD_SIZE": 8, "OMP_NUM_THREADS": 1}
SRUN = {"SLURM_PROCID": 11, "SLURM_STEP_NUM_TASKS": 16, "SLURM_STEP_TASKS_PER_NODE": "8(x2)"}
SRUN_A_NODE = {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
LAUNCHES = {
    "torchrun": TORCHRUN,
    "torchrun under srun": {**TORCHRUN, **SRUN_A_NODE},
    "DeepSpeed": {**EXPORTED, "LOCAL_SIZE": 8},
    "horovodrun": {"HOROVOD_RANK": 11, "HOROVOD_SIZE": 16, "HOROVOD_LOCAL_SIZE": 8},
    "MPICH": {"PMI_RANK": 11, "PMI_SIZE": 16, "MPI_LOCALNRANKS": 8},
    "srun": SRUN,
    "srun with exported ranks": {**EXPORTED, **SRUN},
    "srun with PMI": {"PMI_RANK": 11, "PMI_SIZE": 16, **SRUN},
}


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path / "host", monkeypatch)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    path = write(
        tmp_path_factory.mktemp("photos") / "f", image_records([encoded(picture(9, 9))] * 4)
    )
    return lambda **options: TFRecordShards(path, transform=ImageNet(size=8), **options)


@pytest.fixture
def pools(monkeypatch):
    """The size of each pool of threads that is started."""
    sizes, start = [], prefetch.thread_pool
    monkeypatch.setattr(prefetch, "thread_pool", lambda size: sizes.append(size) or start(size))
    return sizes


@pytest.fixture
def in_group(monkeypatch):
    def join(rank, size):
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_rank", lambda: rank)
        monkeypatch.setattr(dist, "get_world_size", lambda: size)

    return join


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.parametrize(
    ("bound", "threads"),
    [
        pytest.param(range(224), 28, id="unbound"),
        pytest.param(range(84, 112), 28, id="bound to its own"),
        pytest.param(range(112), 28, id="4 on a NUMA node"),
        pytest.param(range(6), 6, id="bound to fewer"),
    ],
)
def test_the_cores_are_divided_once(host, photos, launch, bound, threads):
    host.launch(**LAUNCHES[launch])
    host.bind(bound)
    host.see_gpus(1)  # So that a guess would be wrong.
    assert photos().rank_info.threads == threads


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({}, 24),
        (SRUN_A_NODE, 24),
        ({"RANK": 1, "WORLD_SIZE": 2}, 24),
        ({"WORLD_SIZE": "many"}, 24),
        ({**SRUN, "SLURM_STEP_TASKS_PER_NODE": "eight"}, 24),
        (SRUN, 3),
        ({**SRUN, "WORLD_SIZE": 16}, 3),
        (TORCHRUN, 3),
    ],
)
def test_a_size_given_as_an_argument_divides_nothing(host, photos, variables, threads):
    """JAX has one process for a host's 8 GPUs, unless a launcher says otherwise."""
    host.join("/", {"cpu.max": "2400000 100000"})
    host.launch(**variables)
    assert photos(rank=1, world_size=16).rank_info.threads == threads


@pytest.mark.parametrize(
    ("variables", "size", "gpus", "threads"),
    [
        pytest.param({}, 16, 4, 6, id="mp.spawn"),
        pytest.param({}, 2, 4, 12, id="on some GPUs"),
        pytest.param({}, 512, 0, 3, id="without GPUs"),
        pytest.param(SRUN_A_NODE, 16, 4, 6, id="under srun"),
        pytest.param({**SRUN_A_NODE, "WORLD_SIZE": 16}, 16, 4, 6, id="Lightning under srun"),
        pytest.param(TORCHRUN, 2, 4, 3, id="a small job among torchrun's ranks"),
    ],
)
def test_a_process_group_has_a_rank_for_each_gpu_unless_its_launcher_says(
    host, photos, in_group, variables, size, gpus, threads
):
    host.join("/", {"cpu.max": "2400000 100000"})
    host.launch(**variables)
    host.see_gpus(gpus)
    in_group(1, size)
    assert photos().rank_info.threads == photos(rank=0, world_size=1).rank_info.threads == threads


@pytest.mark.parametrize(
    ("kind", "threads"),
    [("images", 32), ("asked", 40), ("selection", 32), ("mix", 5), ("features", 8), ("frames", 32)],
)
def test_rank_info_gives_the_threads_of_a_pass(host, photos, pools, tmp_path, kind, threads):
    dataset = {
        "images": lambda: photos(batch_size=2),
        "asked": lambda: photos(batch_size=2, num_threads=40),
        "selection": lambda: photos(batch_size=2).select([0, 2]),
        "mix": lambda: Mix([photos(num_threads=2)], [1], batch_size=2, num_threads=5),
        "features": lambda: shards(numbered(tmp_path / "data", 4), batch_size=2),
        "frames": lambda: Frames(rlds(tmp_path / "data", [[2]]), batch_size=2),
    }[kind]()
    pools.clear()
    list(dataset), list(Loader(dataset))
    assert pools == [dataset.rank_info.threads] * 2 == [threads] * 2


def test_workers_divide_the_ranks_cores(host, photos, pools, forking):
    host.launch(**TORCHRUN)
    dataset = photos(rank=0, world_size=1)
    seen = DataLoader(dataset, 2, num_workers=2, collate_fn=lambda _: (dataset.rank_info, pools))
    assert [(info.threads, used) for info, used in seen] == [(14, [14])] * 2


def test_random_access_has_the_same_share(host, photos):
    host.launch(**TORCHRUN)
    host.bind(range(84, 112))
    with mock.patch("tfbridge.pipeline.runner.run_now", wraps=prefetch.run_now) as run_now:
        photos().indexed()[0]
    run_now.assert_called_once_with(mock.ANY, 28)


class TestRankInfo:
    def test_it_is_a_tuple_of_three(self):
        rank, size, source = info = RankInfo(1, 2, "x", threads=7)
        assert (rank, size, source) == info == RankInfo(1, 2, "x") and len(info) == 3
        assert hash(info) == hash((1, 2, "x"))
        assert info._asdict() == {"rank": 1, "world_size": 2, "source": "x"}
        assert repr(info) == "RankInfo(rank=1, world_size=2, source='x', threads=7)"

    def test_copies_keep_the_threads(self):
        info = RankInfo(1, 2, "x", 7)
        copies = [pickle.loads(pickle.dumps(info, protocol)) for protocol in (0, 2, 5)]
        for other in *copies, copy.deepcopy(info), info._replace(source="x"):
            assert (other, other.threads) == (info, 7)

    def test_a_pickle_without_threads_opens(self):
        info = pickle.loads((FIXTURES / "rank-info.pickle").read_bytes())
        assert (info, info.threads) == ((1, 2, "arguments"), None)
