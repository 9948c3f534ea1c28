"""The test cluster without Docker: Kubernetes' own programs, in namespaces of their own."""

import contextlib
import fcntl
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools import cgroups, debian, images, toolchain

CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "systemd")
NAMESPACES = (
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
    "--net",
    "--mount",
    "--uts",
    "--ipc",
    "--cgroup",
)


def obstacle() -> str | None:
    """Why this machine cannot run it, or None."""
    if os.geteuid() != 0:
        return "it needs root"
    if not cgroups.are_mounted(CONTROLLERS):
        return "it needs cgroup v1, with each controller mounted separately"
    if not debian.available():
        return "it needs apt, for containerd"
    if subprocess.run(["unshare", *NAMESPACES, "true"], capture_output=True).returncode:
        return "it cannot create namespaces"
    return None


def run(command: list[str], environ: dict[str, str], extras: images.Extras) -> int:
    node = toolchain.prefix(os.environ.get("NODE_ENVIRONMENT", "node"))
    archives = images.archives(extras)
    with (
        _image_store() as store,
        tempfile.TemporaryDirectory() as state,
        cgroups.private(CONTROLLERS) as groups,
    ):

        def join_cgroups() -> None:
            for group in groups:
                (group / "cgroup.procs").write_text(str(os.getpid()))

        environ = {
            **environ,
            "PATH": f"{node}/bin:{sys.prefix}/bin:{debian.programs()}:{environ['PATH']}",
            "STATE": state,
            "STORE": str(store),
            "CNI_BIN": f"{node}/lib/cni",
            "CONTROLLERS": " ".join(CONTROLLERS),
            "IMAGE_ARCHIVES": "\n".join(map(str, archives)),
        }
        script = Path(__file__).with_name("node.sh")
        cluster = subprocess.Popen(
            ["unshare", *NAMESPACES, script, *command], env=environ, preexec_fn=join_cgroups
        )
        try:
            return cluster.wait()
        finally:
            cluster.kill()
            cluster.wait()
            (toolchain.TOOLS / "cluster-logs").mkdir(exist_ok=True)
            for log in Path(state).glob("*.log"):
                shutil.copy(log, toolchain.TOOLS / "cluster-logs")


@contextlib.contextmanager
def _image_store() -> Iterator[Path]:
    """containerd's folder, which is kept between runs.

    Each cluster that runs at the same time needs one of its own.
    """
    for number in itertools.count():
        store = toolchain.TOOLS / f"containerd-{number}"
        store.mkdir(exist_ok=True)
        with open(store / "lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield store
            return
