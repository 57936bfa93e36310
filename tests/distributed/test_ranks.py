"""Where the rank comes from."""

import json
from pathlib import Path

import pytest
from simulated_host import Host
from support import ids, numbered, shards, torchrun

from tfbridge.distributed import topology

FAMILIES = [
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    tuple(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
]
DEEPSPEED = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE"
EXPORTED = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1}


def srun(*values):
    return dict(zip((*FAMILIES[-1], "SLURM_NODEID"), values))


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path, 24)


@pytest.fixture
def launch(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


def share(data, rank, world_size):
    return ids(shards(data, rank=rank, world_size=world_size))


@pytest.mark.parametrize("family", range(len(FAMILIES)))
def test_the_first_launcher_family_wins(data, launch, family):
    dataset = shards(data)
    for rank, size, *_ in FAMILIES[family + 1 :]:
        launch(**{rank: 0, size: 2})
    launch(**dict(zip(FAMILIES[family], (3, 4))))
    assert ids(dataset) == share(data, 3, 4) == [3, 7, 11, 15, 19, 23]
    assert len(dataset) == 6
    assert dataset.rank_info == (3, 4, " and ".join(FAMILIES[family][:2]))


@pytest.mark.parametrize("names", [*FAMILIES, DEEPSPEED])
def test_sharding_within_a_host(data, launch, names):
    launch(**dict(zip(names, (5, 8, 1, 2))))
    assert ids(shards(data, group="local")) == share(data, 1, 2)


@pytest.mark.parametrize(("node", "size"), [(0, 8), (1, 8), (2, 4), (3, 2), (5, 2)])
def test_slurms_nodes_may_differ(data, launch, node, size):
    launch(**srun(9, 26, 1, "8(x2),4,2(x3)", node))
    assert shards(data, group="local").rank_info[:2] == (1, size)


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({"LOCAL_WORLD_SIZE": 4, **srun(1, 2, 0, "1(x2)", 1)}, id="torchrun in srun"),
        pytest.param({"LOCAL_SIZE": 4, **srun(1, 2, 0, "1(x2)", 1)}, id="DeepSpeed in srun"),
        pytest.param(srun(5, 8, 1, "4(x2)", 1), id="exported from srun"),
        pytest.param(dict(zip(FAMILIES[2], (5, 8, 1, 4))), id="exported from mpirun"),
        pytest.param({"LOCAL_WORLD_SIZE": 16, **srun(5, 8, 1, "4(x2)", 1)}, id="impossible size"),
        pytest.param(
            {"LOCAL_SIZE": 4, "CROSS_SIZE": 2, "LOCAL_WORLD_SIZE": 2}, id="stale torchrun"
        ),
        pytest.param(
            {"LOCAL_SIZE": 2, "CROSS_SIZE": 2, "LOCAL_WORLD_SIZE": 4, "TORCHELASTIC_RUN_ID": "job"},
            id="stale DeepSpeed",
        ),
    ],
)
def test_the_local_size_is_from_the_launcher_of_these_ranks(data, launch, variables):
    launch(**EXPORTED, **variables)
    assert ids(shards(data, group="local")) == share(data, 1, 4)


def test_sbatch_without_srun_is_one_process(data, launch):
    launch(SLURM_NTASKS=4, SLURM_PROCID=0)
    assert ids(shards(data)) == list(range(24))
    assert shards(data).rank_info == (0, 1, "no launcher")


def test_arguments_come_before_the_launcher(data, launch):
    launch(RANK=0, WORLD_SIZE=2)
    info = shards(data, rank=4, world_size=5).rank_info
    assert (info.rank, info.world_size, info.source) == (4, 5, "arguments")


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"WORLD_SIZE": 2}, {}, "WORLD_SIZE is 2 but RANK is not set"),
        ({"WORLD_SIZE": 2, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}, {}, "RANK is not set"),
        ({"WORLD_SIZE": 2, "RANK": 2}, {}, "RANK is 2, but must be below WORLD_SIZE"),
        ({"WORLD_SIZE": "two", "RANK": 0}, {}, "WORLD_SIZE must be an integer"),
        ({"WORLD_SIZE": 2, "RANK": 0}, {"group": "local"}, "how many ranks this host has"),
        ({**EXPORTED, **srun(1, 2, 0, "1(x2)", 1)}, {"group": "local"}, "how many ranks this host"),
        ({**EXPORTED, **srun(2, 8, 0, "1(x8)", 2)}, {"group": "local"}, "how many ranks this host"),
        (srun(5, 8, 1, "6,2", 2), {"group": "local"}, "no number of tasks for SLURM_NODEID 2"),
        (srun(5, 8, 1, "6,2"), {"group": "local"}, "no number of tasks for SLURM_NODEID None"),
        (srun(5, 8, 1, "4,4x", 0), {"group": "local"}, "TASKS_PER_NODE is '4,4x'"),
        (srun(5, 8, 2, "6,2", 1), {"group": "local"}, "SLURM_LOCALID is 2, but must be below"),
    ],
)
def test_a_rank_is_never_guessed(data, launch, variables, options, message):
    launch(**variables)
    dataset = shards(data, **options)
    with pytest.raises(ValueError, match=message):
        list(dataset)


@pytest.mark.parametrize(
    ("variables", "allowed", "quota", "cores"),
    [
        ({}, 64, 6.5, 7),
        ({"RANK": 0, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8, "OMP_NUM_THREADS": 1}, 64, 99, 8),
        ({"RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}, 8, 99, 2),
    ],
)
def test_ranks_share_a_containers_cores(tmp_path, monkeypatch, variables, allowed, quota, cores):
    host = Host(tmp_path / "host", monkeypatch)
    host.join("/", {"cpu.max": f"{quota * 1000:.0f} 1000", "cpuset.cpus": f"0-{allowed - 1}"})
    host.bind(range(allowed))
    host.launch(**variables)
    assert topology.Placement(None, None, None).resolve().cores == cores


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """What both ranks of a real torchrun job read, by case: [step][rank] lists of ids."""
    data, results = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("results")
    numbered(data, 60, 2, 41)
    script = Path(__file__).with_name("gather_every_step.py")
    torchrun(2, script, data, results / "steps", env={"TFBRIDGE_CACHE": str(results)})
    return data, json.loads((results / "steps").read_text())


def flat(steps):
    return [number for step in steps for batch in step for number in batch]


class TestUnderTorchrun:
    @pytest.mark.parametrize("form", ["fast", "familiar"])
    def test_every_record_is_where_it_belongs(self, job, form):
        _, cases = job
        assert sorted(flat(cases[f"{form} mask"])) == list(range(103))
        repeated, dropped = flat(cases[f"{form} repeat"]), flat(cases[f"{form} drop"])
        assert (len(repeated), len(set(repeated))) == (104, 103)
        assert len(dropped) == len(set(dropped)) == (96 if form == "fast" else 102)

    def test_a_step_holds_what_one_process_would_read(self, job):
        data, cases = job
        alone = shards(data, batch_size=16, shuffle=True)
        assert [set(flat([step])) for step in cases["fast repeat"]] == [
            set(ids([batch])) for batch in alone
        ]

    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_a_dataset_built_before_the_process_group_shards(self, job, method):
        _, cases = job
        assert cases[f"early {method}"] == cases["fast repeat"]

    def test_a_group_of_one_reads_everything(self, job):
        _, cases = job
        assert cases["own group"] == [[list(range(103))] * 2]
