"""A program in a fork of the server does what it does in a fresh interpreter."""

import subprocess
import time

import pytest
from support import fork, fork_code

CODE = """
import atexit, os, sys, tempfile
atexit.register(print, "at exit")
print(__name__, sys.argv[1:], os.getcwd(), tempfile.gettempdir())
sys.exit("failed")
"""


@pytest.mark.parametrize("program", [["-c", CODE], ["-m", "program"], ["program.py"]])
def test_arguments_environment_directory_and_output(tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program.py").write_text(CODE)
    finished = fork(*program, 1, "a b", env={"TMPDIR": str(tmp_path)}, check=False)
    assert finished.stdout == f"__main__ ['1', 'a b'] {tmp_path} {tmp_path}\nat exit\n"
    assert (finished.returncode, finished.stderr) == (1, "failed\n")


def test_an_error_fails_the_test():
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        fork_code("1 / 0")


def test_each_program_draws_other_numbers():
    code = "import random, numpy, torch; print(random.random(), numpy.random.rand(), torch.rand(9))"
    first, second = (fork_code(code).stdout.split(maxsplit=2) for _ in range(2))
    assert all(draw != other for draw, other in zip(first, second))


def test_a_hang_is_ended_in_every_process_that_holds_the_output():
    start = time.monotonic()
    with pytest.raises(subprocess.TimeoutExpired):
        fork_code("import os, time; os.fork(); time.sleep(120)", timeout=0.5)
    assert time.monotonic() - start < 100
