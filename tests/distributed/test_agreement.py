"""Under real torchrun, ranks that differ are stopped, and a rank that iterates alone is not."""

import json
import re
from pathlib import Path

import pytest
from support import fork_code, numbered, torchrun

pytestmark = pytest.mark.slow

FORMS = ["Loader", "DataLoader", "workers", "persistent"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    data, output = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("output")
    numbered(data, 160, 160)
    script = Path(__file__).with_name("compare_ranks.py")
    torchrun(2, script, data, output, checks_memory=True, env={"TFBRIDGE_CACHE": str(output)})
    ranks = [json.loads((output / f"rank-{rank}").read_text()) for rank in range(2)]
    return {case: [found[case] for found in ranks] for case in ranks[0]}


def in_every_form(*cases):
    return [f"{case} {form}" for case in cases for form in FORMS]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        *((case, r"seed \(4[23] and 4[23]\).* same seed") for case in in_every_form("seed")),
        *(
            (case, r"epoch \(. and .\).* set_epoch")
            for case in in_every_form("epoch", "extra pass")
        ),
        ("data", "data, .* rank=0 and world_size=1"),
        ("batch size", r"batch_size \(. and .\)"),
        ("loader's batch size", "the DataLoader's batch_size"),
        ("selection", "selection"),
        ("seed, with numbers", "seed"),
        ("position", "position .* same saved state"),
    ],
)
def test_the_difference_is_named(results, case, message):
    (error,) = filter(None, results[case])
    assert re.search(f"ranks [01] and [01] differ in {message}", error)


@pytest.mark.parametrize(
    "case",
    [
        *in_every_form("one peeks", "extra pass, then set_epoch", "extra pass, unshuffled"),
        *("seed, unshuffled", "data of its own", "unjoined"),
    ],
)
def test_what_divides_the_records_rightly_goes_on(results, case):
    assert results[case] == [None, None]


def test_a_device_mesh_reaches_a_mix_through_its_datasets(results):
    pytest.importorskip("torch.distributed.device_mesh", reason="torch 2.2 brings it")
    first, second = results["meshes"]
    assert sorted(first["dp=2"] + second["dp=2"]) == list(range(160))
    assert first["dp=1"] == second["dp=1"] and len(first["dp=1"]) == 160
    assert 'group=mesh["dp"]' in first["whole"]


def test_a_group_on_mpi_is_left_alone(tmp_path):
    """No torch that we install has MPI, so a group is given the name and the store of one."""
    fork_code(
        f"""
        import torch.distributed as dist
        from tfbridge.distributed.agreement import Agreement, Claim

        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        no_store = dist.Store() if hasattr(dist, "device_mesh") else None
        groups = dist.distributed_c10d._world.pg_map
        groups[dist.group.WORLD] = "mpi", dist.PrefixStore("0/", no_store)
        assert not Agreement("dataset", Claim({{"seed": 0}}, {{"epoch": 0}})).check()
        """
    )
