"""A host of 224 cores, whose control groups are ordinary directories."""

import os

import torch

from tfbridge.host import cgroups


class Host:
    """What the kernel tells a process. At first that is in no group, and bound to nothing."""

    def __init__(self, directory, monkeypatch):
        self._directory, self._monkeypatch = directory, monkeypatch
        self._memberships, self._mounts = [], ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        directory.mkdir()
        monkeypatch.setattr(cgroups, "_PROCESS", directory)
        monkeypatch.setattr(os, "cpu_count", lambda: 224)
        self.bind(range(224))
        self.see_gpus(8)

    def bind(self, cores):
        self._monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cores), raising=False)

    def see_gpus(self, count):
        self._monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    def launch(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))

    def join(self, group, files, controllers="", root="/"):
        """Enter a `group` of a tree that is mounted from `root` down, and holds these `files`.

        With `controllers`, the tree is of version 1.
        """
        point = self._directory / "sys fs" / (controllers or "unified")
        for name, text in files.items():
            (point / name).parent.mkdir(parents=True, exist_ok=True)
            (point / name).write_text(f"{text}\n")
        kind = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
        fields = (path.replace("\\", r"\134").replace(" ", r"\040") for path in (root, str(point)))
        self._mounts.append(f"30 22 0:27 {' '.join(fields)} rw,nosuid shared:9 - {kind}")
        self._memberships.append(f"{len(self._mounts) if controllers else 0}:{controllers}:{group}")
        (self._directory / "mountinfo").write_text("\n".join(self._mounts) + "\n")
        (self._directory / "cgroup").write_text("\n".join(self._memberships) + "\n")
