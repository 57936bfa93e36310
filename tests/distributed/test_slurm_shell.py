"""A process under `srun --pty`. The variables are those that Slurm 22.05 sets."""

import os
import subprocess
import sys

import pytest
from support import ids, numbered, shards

from tfbridge.distributed import slurm_shell

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads 8 records as task 0 of 4 in a step of `srun --pty`, or with other variables."""

    def under(has_terminal=True, **changes):
        variables = {"PROCID": 0, "STEP_NUM_TASKS": 4, "STEP_ID": 0, "PTY_PORT": 42987, **changes}
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        monkeypatch.setattr(slurm_shell, "_has_terminal", lambda: has_terminal)
        return ids(shards(numbered(tmp_path, 8)))

    return under


@pytest.fixture
def task():
    """Starts a process that stands for the task, and gives its id."""
    started = []

    def start(*command):
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        started[-1].stdin.write(b"echo\n")
        started[-1].stdin.flush()
        started[-1].stdout.readline()  # By now it has its own command line.
        return started[-1].pid

    yield start
    for process in started:
        process.communicate()


@pytest.mark.parametrize("step", [0, 3])
def test_a_program_that_is_typed_into_the_shell_reads_everything(read, task, step):
    assert read(TASK_PID=task("sh"), STEP_ID=step) == list(range(8))


def test_srun_from_that_shell_shards(read, task):
    assert read(False, STEP_ID=1, TASK_PID=os.getpid()) == [0, 4]
    assert read(False, STEP_ID=2, TASK_PID=task("sh", "-c", "cat; true")) == [0, 4]
    assert read(False, STEP_ID=2, PROCID=3) == [3, 7]


def test_a_program_that_is_the_task_itself_shards(read):
    assert read(TASK_PID=os.getpid()) == [0, 4]


@pytest.mark.parametrize(("step", "has_terminal"), [(0, False), (2, True)])
def test_under_another_program_it_asks(read, task, monkeypatch, tmp_path, step, has_terminal):
    with pytest.raises(ValueError, match=r"srun --pty.*unset SLURM_STEP_NUM_TASKS"):
        read(has_terminal, STEP_ID=step, TASK_PID=task("cat"))
    assert len(ids(shards(tmp_path, rank=0, world_size=1))) == 8
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")
    assert len(ids(shards(tmp_path))) == 8
