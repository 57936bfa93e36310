"""Ranks that write one set, and ranks that must not write the same one."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from support import contents, run_code, stored_ids
from writing_ranks import KILLS, NEW_IDS, OLD_IDS, check_kill, check_sets, run_job

from tfbridge import RecordWriter, ShardedWriter
from tfbridge.distributed import job_store
from tfbridge.host import upstream
from tfbridge.storage import mounts
from tfbridge.writing import claims


def write(prefix, ids, **options):
    with ShardedWriter(prefix, num_shards=1, **options) as writer:
        writer.write_batch({"id": ids})


@pytest.mark.slow
def test_each_record_is_in_the_set_once_and_nothing_else_is_there(tmp_path):
    for name, paths in check_sets(tmp_path / "results", tmp_path / "out").items():
        assert sorted(map(str, (tmp_path / "out" / name).iterdir())) == paths


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "moment", "expected"), KILLS)
def test_a_killed_rank_never_leaves_part_of_a_set(tmp_path, victim, moment, expected):
    check_kill(tmp_path / "results", tmp_path / "out", victim, moment, expected)
    write(tmp_path / "out/x", [5], overwrite=True)
    assert os.listdir(tmp_path / "out") == ["x-00000-of-00001"]


@pytest.mark.slow
def test_mistakes_end_in_an_error_on_every_rank(tmp_path):
    out = tmp_path / "out"
    write(out / "old/x", OLD_IDS)
    before = contents(out / "old")
    by_rank = run_job(tmp_path / "results", "write_with_mistakes", out)
    outcomes = {name: [outcomes[name] for outcomes in by_rank] for name in by_rank[0]}

    failed = (
        f"TFBridgeError: {out}/old/x was not written: rank %d failed: KeyError('no such column')"
    )
    raised = "KeyError: 'no such column'"
    assert outcomes["a follower fails"] == [failed % 2, failed % 2, raised]
    assert outcomes["the leader fails"] == [raised, failed % 0, failed % 0]
    for name, message in {
        "it exists": "the output exists",
        "other prefixes": "ranks 0 and 1 differ in prefix and suffix",
        "other types": "rank 2 disagrees with an earlier rank: feature",
        "other disks": "rank 2 does not see what rank 0 writes",
    }.items():
        assert all(message in outcome for outcome in outcomes[name]), outcomes[name]
    assert os.listdir(out / "old") == ["x-00000-of-00001"] and contents(out / "old") == before
    assert os.listdir(out / "types") == os.listdir(out / "unshared") == []

    assert stored_ids(out / "group-0") == sorted(stored_ids(out / "local")) == NEW_IDS
    for name in "no group", "one file", "write_records", "write_episodes":
        first, *others = outcomes[name]
        assert first in (None, 1)
        for rank, outcome in enumerate(others, start=1):
            assert f"ranks 0 and {rank} both write" in outcome
            assert "group=" in outcome and "overwrite" not in outcome
    assert stored_ids(out / "alone") == stored_ids(out / "file") == stored_ids(out / "rows") == [0]
    assert stored_ids(sorted((out / "names").iterdir())) == [0, 1, 2]
    assert stored_ids(out / "twice") == [0]
    assert stored_ids(out / "copy") == OLD_IDS


UNSUPERVISED_RANK = """
    import datetime, os, signal, sys, time
    import torch.distributed as dist
    from tfbridge import ShardedWriter
    from tfbridge.distributed import rank_group

    prefix, port, rank, event = sys.argv[1:]
    rank_group._HEARTBEAT_SECONDS, rank_group._MAX_SILENT_SECONDS = 0.1, 2
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=3, rank=int(rank))
    if event == "never opens":
        os._exit(0)
    if rank == "0":
        rank_group.upstream.default_store().set_timeout(datetime.timedelta(seconds=4))
    with ShardedWriter(prefix, num_shards=3, group=dist.group.WORLD) as writer:
        writer.write({"id": int(rank)})
        if event == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if event == "is slow":
            time.sleep(5)
"""


def run_without_launcher(prefix, odd_rank, event):
    """Return how each rank ended. Nothing stops the others when one dies."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def run_rank(rank):
        own_event = event if rank == odd_rank else ""
        return run_code(UNSUPERVISED_RANK, prefix, port, rank, own_event, check=False, timeout=90)

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(run_rank, range(3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("odd_rank", "event", "message"),
    [
        (1, "is killed", "rank 1 has not answered for 2 s. It may have been killed"),
        (1, "never opens", "rank 1 has not answered for 4 s. Every rank must take part"),
        (0, "is killed", "the process that connects the ranks"),
    ],
)
def test_ranks_do_not_wait_for_one_that_is_gone(tmp_path, odd_rank, event, message):
    ranks = run_without_launcher(tmp_path / "x", odd_rank, event)
    survivors = [finished for rank, finished in enumerate(ranks) if rank != odd_rank]
    assert all("x was not written" in finished.stderr for finished in survivors)
    assert message in survivors[0].stderr
    assert list(tmp_path.glob("x*")) == []


@pytest.mark.slow
def test_ranks_wait_for_a_slow_one_beyond_any_timeout(tmp_path):
    ranks = run_without_launcher(tmp_path / "x", 1, "is slow")
    assert [finished.returncode for finished in ranks] == [0, 0, 0]
    assert stored_ids(tmp_path) == [0, 1, 2]


def test_without_a_process_group_the_world_is_one_process(tmp_path):
    write(tmp_path / "x", [1], group=dist.group.WORLD)
    assert stored_ids(tmp_path) == [1]


@pytest.fixture
def as_rank(monkeypatch, tmp_path):
    """A function that gives this process the variables of a rank of a job."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")

    def become(rank, job="a"):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", job)

    return become


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_rank_is_refused_without_a_process_group_too(tmp_path, as_rank, overwrite):
    as_rank(1)
    write(tmp_path / "out/x", [1])
    as_rank(0)
    with pytest.raises(ValueError, match=r"ranks 1 and 0 both write .*group="):
        write(tmp_path / "out/../out/x", [0], overwrite=overwrite)
    with pytest.raises(ValueError, match="Call init_process_group first"):
        write(tmp_path / "out/y", [0], group="local")
    assert stored_ids(tmp_path / "out") == [1]
    as_rank(0, job="b")
    write(tmp_path / "out/x", [0], overwrite=True)
    assert stored_ids(tmp_path / "out") == [0]


def test_ranks_may_write_one_file_only_with_the_same_records(tmp_path, as_rank):
    def write_file(rank, number):
        as_rank(rank)
        with RecordWriter(tmp_path / "file", "gzip") as writer:
            writer.write({"id": number})

    for rank, number in (0, 1), (1, 1), (1, 2), (0, 2), (0, 3):
        write_file(rank, number)
    with pytest.raises(ValueError, match=r"ranks 0 and 1 both write .*group="):
        write_file(1, 4)
    assert stored_ids(tmp_path / "file") == [3]


@pytest.mark.parametrize(("kind", "is_shared"), [("ext4", False), ("lustre", True), ("nfs4", True)])
def test_hosts_clash_only_on_a_disk_that_they_share(
    tmp_path, as_rank, monkeypatch, kind, is_shared
):
    store = dist.HashStore()
    monkeypatch.setattr(job_store, "has_store", lambda: True)
    monkeypatch.setattr(upstream, "default_store", lambda: store)
    monkeypatch.setattr(mounts, "_mount_kind", lambda _: kind)

    def claim_on_host(rank):
        as_rank(rank)
        (tmp_path / f"tmp-{rank}").mkdir()
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / f"tmp-{rank}"))
        monkeypatch.setattr(socket, "gethostname", lambda: f"host-{rank}")
        claims.claim_output(tmp_path / "x")

    claim_on_host(0)
    if is_shared:
        with pytest.raises(ValueError, match="ranks 0 and 1 both write"):
            claim_on_host(1)
    else:
        claim_on_host(1)
