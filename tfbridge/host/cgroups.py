"""Finding this process's Linux control groups (cgroups), where Docker and Slurm set their limits.

Version 1 has a tree of groups, or hierarchy, for each controller, such as "cpu" or "memory".
Version 2 has one hierarchy for all of them.
"""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")
_V2_HIERARCHY = ""  # Its line in /proc/self/cgroup names no controller.
# A line of /proc/self/cgroup: the controllers, and the group.
_MEMBERSHIP = r"^\d+:([^:]*):(.*)"
# A line of /proc/self/mountinfo: the top group, the mount point, "2" or nothing, and the options.
_MOUNT = r"^(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S* (\S+)$"


def group_directories(controller: str) -> tuple[Path, ...]:
    """Return the directory of this process's group, and then of each visible group above it.

    They are of version 1 if that has the `controller`, and otherwise of version 2.
    """
    return _find_directories(
        controller, read_kernel_file(_PROCESS / "cgroup"), _PROCESS / "mountinfo"
    )


def read_kernel_file(path: Path) -> str:
    """Read one of the kernel's files. Return an empty string if it cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


@functools.lru_cache(maxsize=16)  # A host can have thousands of mounts.
def _find_directories(controller: str, memberships: str, mountinfo: Path) -> tuple[Path, ...]:
    group_by_hierarchy = {}
    for controllers, path in re.findall(_MEMBERSHIP, memberships, re.MULTILINE):
        for name in controllers.split(","):
            group_by_hierarchy[name] = path
    hierarchy = controller if controller in group_by_hierarchy else _V2_HIERARCHY
    group = PurePosixPath(group_by_hierarchy.get(hierarchy, "/"))
    if ".." in group.parts:  # It lies outside this cgroup namespace, and so outside its mounts.
        return ()
    # A container may have only its own part of the tree, while the path is from the host's root.
    top_groups = _read_mounts(hierarchy, mountinfo)
    for mount_point in sorted(top_groups, key=lambda point: len(top_groups[point])):
        if group.is_relative_to(top_groups[mount_point]):
            relative = group.relative_to(top_groups[mount_point])
            return tuple(mount_point / path for path in (relative, *relative.parents))
    return tuple(top_groups)[:1]


def _read_mounts(hierarchy: str, mountinfo: Path) -> dict[Path, str]:
    """Return each mount point of a hierarchy, with the group that is at the top of that mount."""
    top_groups = {}
    mounts = re.findall(_MOUNT, read_kernel_file(mountinfo), re.MULTILINE)
    for top_group, mount_point, version, options in mounts:
        if hierarchy == _V2_HIERARCHY:
            is_wanted = version == "2"
        else:
            is_wanted = hierarchy in options.split(",")
        if is_wanted:
            top_groups[Path(_unescape(mount_point))] = _unescape(top_group)
    return top_groups


def _unescape(field: str) -> str:
    """Decode the octal escapes with which mountinfo writes spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
