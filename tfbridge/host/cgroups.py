"""The Linux control groups that hold this process, where Docker and Slurm set their limits."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def groups_of(controller: str) -> tuple[Path, ...]:
    """The directory of this process's group, and then of each group above it that can be seen.

    They are of version 1 if that has the `controller`, and otherwise of version 2.
    """
    return _directories(controller, text_of(_PROCESS / "cgroup"), _PROCESS / "mountinfo")


def text_of(path: Path) -> str:
    """What one of the kernel's files holds, which is nothing where it does not exist."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


@functools.lru_cache(maxsize=16)  # A host can have thousands of mounts.
def _directories(controller: str, memberships: str, mountinfo: Path) -> tuple[Path, ...]:
    lines = re.findall(r"^\d+:([^:]*):(.*)", memberships, re.MULTILINE)
    paths = {name: path for names, path in lines for name in names.split(",")}
    hierarchy = controller if controller in paths else ""
    group = PurePosixPath(paths.get(hierarchy, "/"))
    if ".." in group.parts:  # It lies outside this cgroup namespace, and so outside its mounts.
        return ()
    # A container may have only its own part of the tree, while the path is from the host's root.
    mounts = _mounts(hierarchy, mountinfo)
    for point, root in sorted(mounts.items(), key=lambda mount: len(mount[1])):
        if group.is_relative_to(root):
            inner = group.relative_to(root)
            return tuple(point / part for part in (inner, *inner.parents))
    return tuple(mounts)[:1]


def _mounts(hierarchy: str, mountinfo: Path) -> dict[Path, str]:
    """The group at the top of each mount of a version 1 controller, or of version 2 for ""."""
    pattern = r"^(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S* (\S+)$"
    return {
        Path(_unescaped(point)): _unescaped(root)
        for root, point, is_second, options in re.findall(pattern, text_of(mountinfo), re.MULTILINE)
        if (hierarchy in options.split(",") if hierarchy else is_second)
    }


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
