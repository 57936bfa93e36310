import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from support import ROOT, fork, numbered, run, run_code, write

COMMANDS = ["inspect", "verify", "index", "windows", "images", "split", "rebalance"]


def test_help_loads_nothing_heavy():
    code = """
        import contextlib, runpy, sys
        for command in sys.argv[1:]:
            sys.argv[1:] = command, "--help"
            with contextlib.suppress(SystemExit):
                runpy.run_module("tfbridge", run_name="__main__")
        assert not {"torch", "numba", "PIL", "tqdm", "tokenizers"} & set(sys.modules)
    """
    assert run_code(code, *COMMANDS).stdout.count("usage: tfbridge") == len(COMMANDS)


def test_the_installed_command_and_the_module_agree():
    script = subprocess.check_output([Path(sys.executable).with_name("tfbridge"), "-h"], text=True)
    assert script == run("-m", "tfbridge", "--help").stdout
    assert all(command in script for command in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: COMMAND"),
        (["split"], "--data-dir is required"),
        (["windows", "--stride", "x"], "invalid int value"),
        (["windows", "--stride", "0"], "stride must be at least 1"),
        (["windows"], "wikicorpus_en_one_article_per_line2.pkl matches no file"),
        (["verify", "no\nsuch\x1b[2J"], r"no\nsuch\x1b[2J matches no file"),
        (["inspect", "f", "--train"], "need --contact-sheet"),
        (["rebalance", "--input-path", "f", "--output-path", "x", "--header"], "--filetype csv"),
    ],
)
def test_an_error_is_one_line(cli, arguments, message):
    printed = cli(*arguments, code=2)
    assert printed.startswith("tfbridge: error: ")
    assert message in printed
    assert printed.count("\n") == 1


@pytest.mark.parametrize("flags", [[], ["--json"], ["--records", 1]])
def test_control_characters_in_data_are_escaped(cli, flags):
    nasty = "a\x1b[31m\r\x07\x9b\u202e\nb"
    write(Path("f"), [{nasty: nasty}])
    printed = cli("inspect", "f", *flags)
    assert "[31m" in printed
    assert printed.replace("\n", "").isprintable()
    assert "\nb" not in printed


def test_a_progress_bar_on_a_terminal_only(tmp_path):
    arguments = ["-m", "tfbridge", "verify", numbered(tmp_path, 3)]
    assert fork(*arguments).stderr == ""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run([sys.executable, *arguments], stderr=theirs, cwd=ROOT, check=True)
    os.close(theirs)
    with contextlib.closing(os.fdopen(ours, "rb", 0)) as terminal:
        assert b"Verifying" in terminal.read(4096)


def test_a_closed_pipe_is_no_error_to_report(tmp_path):
    command = [
        sys.executable,
        "-m",
        "tfbridge",
        "inspect",
        numbered(tmp_path, 9000),
        "--records",
        "9000",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT) as job:
        assert job.stdout.readline() == b'{"id": [0]}\n'
        job.stdout.close()
        assert job.stderr.read() == b""
