"""Telling a process in an interactive Slurm shell from a task of `srun`.

`srun --pty -n4 bash` gives the shell the variables of task 0 of 4, and so every program that is run
there. An `srun` from that shell inherits SLURM_PTY_PORT too, but is a later step with no terminal.
"""

from __future__ import annotations

import contextlib
import os
import pathlib

from tfbridge.errors import ArgumentError

_SHELLS = "sh", "bash", "zsh", "fish", "dash", "ksh", "csh", "tcsh"


def is_alone_in_shell() -> bool:
    """Return whether Slurm's variables are a shell's, and no other task runs this program.

    Raises where that cannot be told.
    """
    num_tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
    is_first_of_several = os.environ.get("SLURM_PROCID") == "0" and num_tasks != "1"
    if "SLURM_PTY_PORT" not in os.environ or not is_first_of_several:
        return False
    task_pid = os.environ.get("SLURM_TASK_PID", "")
    if task_pid == str(os.getpid()):
        return False
    if _is_interactive_shell(task_pid):
        return True
    is_later_step = os.environ.get("SLURM_STEP_ID", "0") != "0"
    if is_later_step and not _has_terminal():
        return False
    raise ArgumentError(
        f"Slurm says that this process is task 0 of {num_tasks}, but it runs under srun --pty, "
        "where it may well be alone. If it is, run `unset SLURM_STEP_NUM_TASKS` first, or pass "
        "rank=0 and world_size=1. To run it as several tasks, start it with srun, without --pty."
    )


def _is_interactive_shell(pid: str) -> bool:
    """Return whether a process is a shell that was given no script or command."""
    with contextlib.suppress(OSError, ValueError):
        command = pathlib.Path(f"/proc/{int(pid)}/cmdline").read_bytes()
        program, *arguments = os.fsdecode(command).rstrip("\0").split("\0")
        is_shell = os.path.basename(program).lstrip("-") in _SHELLS
        return is_shell and all(argument.startswith("-") for argument in arguments)
    return False


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
