"""Runs a command, or a shell, beside a Slurm cluster that has no route out and ends with the command.

Usage: python -m tools.slurm [COMMAND...]
The variables PROCTRACK (linuxproc, pgid or cgroup), NODES, KILL_WAIT and GRACE_TIME change the cluster.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import debian
from tools.slurm import packages
from tools.slurm.cluster import NODES, Cluster, Options

_INSIDE = "--inside"
_NAMESPACES = ["--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]
_AS_USER = ["--map-current-user", "--keep-caps"]


def main(command: list[str]) -> int:
    if not debian.available():
        sys.exit("no Slurm can start: it needs apt, for Slurm's packages")
    packages.root()  # There is no route out once we are inside.
    unshare = ["unshare", *_NAMESPACES, *(_AS_USER if os.geteuid() else [])]
    init = str(debian.programs() / "tini")  # Slurm's daemons leave orphans.
    os.execvp("unshare", [*unshare, init, "--", sys.executable, "-m", "tools.slurm", _INSIDE, *command])


def inside(command: list[str]) -> int:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    given, default = os.environ.get, Options()
    options = Options(
        default.tracking,
        int(given("NODES") or default.nodes),
        int(given("KILL_WAIT") or default.kill_wait),
        int(given("GRACE_TIME") or default.grace),
    )
    with tempfile.TemporaryDirectory() as folder:
        _make_network(Path(folder, "hosts"))
        with contextlib.closing(Cluster(Path(folder), options)) as cluster:
            cluster.start()
            path = os.pathsep.join([str(cluster.bin), os.path.dirname(sys.executable), os.environ["PATH"]])
            code = subprocess.run(command, env={**os.environ, **cluster.variables, "PATH": path}).returncode
            return code if code >= 0 else 128 - code


def _make_network(hosts: Path) -> None:
    """Scripts look up the nodes' names, and their own host's."""
    busybox = debian.programs() / "busybox"
    hosts.write_text(f"127.0.0.1 localhost {' '.join(NODES)}\n")
    subprocess.run([busybox, "mount", "--bind", hosts, "/etc/hosts"], check=True)
    subprocess.run([busybox, "hostname", "localhost"], check=True)
    subprocess.run([busybox, "ip", "link", "set", "lo", "up"], check=True)
    # Slurm resolves no name on a machine whose only address is 127.0.0.1.
    subprocess.run([busybox, "ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)


sys.exit(inside(sys.argv[2:]) if sys.argv[1:2] == [_INSIDE] else main(sys.argv[1:] or ["bash"]))
