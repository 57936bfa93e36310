"""Ranks under torch_xla, which needs a torch of its own and so has a stand-in here.

The stand-in has the variables and the public functions of torch_xla 2.9.
"""

import multiprocessing
import sys
from types import SimpleNamespace

import pytest
from simulated_host import Host
from support import drained, ids, numbered, shards
from torch.utils.data import DataLoader, IterableDataset


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path / "data", 24)


@pytest.fixture
def host(tmp_path, monkeypatch):
    return Host(tmp_path / "host", monkeypatch)


@pytest.fixture
def runtime(host, monkeypatch):
    """The runtime of rank 5 of 8, the second of the 4 that torch_xla has spawned on its host."""
    answers = {"global_ordinal": 5, "world_size": 8, "local_ordinal": 1, "local_device_count": 4}
    answers.update(addressable_device_count=1, process_count=8, is_spmd=False)
    module = SimpleNamespace(
        **{name: lambda answer=answer: answer for name, answer in answers.items()}
    )
    monkeypatch.setitem(sys.modules, "torch_xla.runtime", module)
    monkeypatch.setattr(multiprocessing, "parent_process", multiprocessing.current_process)
    host.launch(PJRT_LOCAL_PROCESS_RANK=1, PJRT_LOCAL_PROCESS_COUNT=4)
    return module


def forbid_starting(runtime):
    for name in set(vars(runtime)) - {"is_spmd"}:
        delattr(runtime, name)


@pytest.mark.parametrize("outer", [{}, {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}])
def test_a_spawned_process_reads_its_share(data, host, runtime, outer):
    host.launch(**outer)
    host.join("/", {"cpu.max": "2400000 100000"})
    dataset = shards(data)
    assert ids(dataset) == [5, 13, 21]
    assert (dataset.rank_info, dataset.rank_info.threads) == ((5, 8, "torch_xla"), 6)
    assert ids(shards(data, group="local")) == [1, 5, 9, 13, 17, 21]


def test_workers_get_the_rank(data, runtime, forking):
    assert ids(DataLoader(shards(data), None, num_workers=2)) == [5, 13, 21]


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_that_are_threads_must_be_given(data, runtime, forking, workers):
    runtime.addressable_device_count = lambda: 2
    with pytest.raises(ValueError, match=r"rank=xr.global_ordinal\(\)"):
        drained(DataLoader(shards(data), None, num_workers=workers))
    assert ids(shards(data, rank=5, world_size=8)) == [5, 13, 21]


def test_a_dataset_that_is_made_in_a_worker_is_refused(data, runtime, forking):
    class Lazy(IterableDataset):
        def __iter__(self):
            yield from shards(data)

    with pytest.raises(ValueError, match="cannot ask it which records are its own"):
        drained(DataLoader(Lazy(), None, num_workers=1))


def test_the_runtime_is_not_started_before_the_launch(data, runtime, monkeypatch):
    forbid_starting(runtime)
    monkeypatch.delenv("PJRT_LOCAL_PROCESS_RANK")
    assert shards(data).rank_info == (0, 1, "no launcher")


def test_nor_while_a_new_worker_imports_the_script(data, runtime, monkeypatch):
    forbid_starting(runtime)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: None)
    assert len(shards(data)) == 24


def test_under_torchrun_its_variables_hold(data, host, runtime):
    forbid_starting(runtime)
    host.launch(RANK=1, WORLD_SIZE=4, LOCAL_WORLD_SIZE=4, TORCHELASTIC_RUN_ID="job")
    assert shards(data).rank_info == (1, 4, "RANK and WORLD_SIZE")


def test_spmd_on_several_hosts_needs_a_rank(data, runtime):
    runtime.is_spmd = lambda: True
    with pytest.raises(ValueError, match="minibatch=True"):
        ids(shards(data))
    assert ids(shards(data, rank=5, world_size=8)) == [5, 13, 21]
    runtime.process_count = lambda: 1
    assert ids(shards(data)) == list(range(24))
