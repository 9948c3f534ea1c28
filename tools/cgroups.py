"""Cgroups of version 1 for a test cluster, which go when it does."""

import contextlib
import os
import secrets
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path

from tools.waiting import until

_ROOT = Path("/sys/fs/cgroup")


def are_mounted(controllers: Iterable[str]) -> bool:
    """Each must have a mount of its own."""
    return all((_ROOT / name).is_dir() and not (_ROOT / name).is_symlink() for name in controllers)


@contextlib.contextmanager
def private(controllers: Iterable[str]) -> Iterator[list[Path]]:
    """Makes cgroups below the caller's own, so that its limits still hold, and removes them afterwards."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = []
    try:
        for name in controllers:
            parent = _ROOT / name / own[name.replace("systemd", "name=systemd")].lstrip("/")
            group = parent / f"hyperpod-graceful-{secrets.token_hex(4)}"
            group.mkdir()
            groups.append(group)
            for inherited in ("cpuset.cpus", "cpuset.mems") if name == "cpuset" else ():
                (group / inherited).write_text((parent / inherited).read_text())
        yield groups
    finally:
        until(lambda: all(map(_remove, groups)), "the cluster's cgroups to empty")


def _remove(group: Path) -> bool:
    """Only the cluster's own processes are in it, such as the slurmstepd of a node that a test has lost."""
    for folder, _, _ in os.walk(group, topdown=False):
        with contextlib.suppress(OSError):
            for pid in Path(folder, "cgroup.procs").read_text().split():
                os.kill(int(pid), signal.SIGKILL)
            os.rmdir(folder)
    return not group.exists()
