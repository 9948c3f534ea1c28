"""One Slurm cluster. It must run inside `python -m tools.slurm`, where the nodes' names lead to loopback."""

import contextlib
import getpass
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from hyperpod_graceful.rehearsal.agent_api import free_port
from tools import cgroups
from tools.slurm import packages
from tools.waiting import until

NODES = ("node1", "node2", "node3", "node4")
# PROCTRACK may also name `cgroup`, which needs root and cgroup v1.
TRACKINGS = (os.environ["PROCTRACK"],) if os.environ.get("PROCTRACK") else ("linuxproc", "pgid")

# A requeued job waits until its credential has expired, and five seconds is the least.
_CONFIG = """\
ClusterName=sandbox
SlurmctldHost=localhost
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge,cred_expire=5
PluginDir={root}/plugins
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/{options.tracking}
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=100000
ReturnToService=2
KillWait={options.kill_wait}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime={options.grace}
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
{options.more}
"""


@dataclass(frozen=True)
class Options:
    tracking: str = TRACKINGS[0]
    nodes: int = 2
    kill_wait: int = 30
    grace: int = 0  # The seconds that a job of `low` has after its preemption begins.
    more: str = ""  # Further lines of slurm.conf.


class Cluster:
    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self.nodes, self._root = folder, NODES[: options.nodes], packages.root()
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}
        self.variables = {"SLURM_CONF": f"{folder}/slurm.conf"}
        self.bin = self._root / "bin"
        nodes = "\n".join(
            f"NodeName={name} NodeHostname=localhost Port={free_port()} CPUs=8" for name in self.nodes
        )
        fields = {"port": free_port(), "user": getpass.getuser(), "nodes": nodes, "options": options}
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, root=self._root, **fields))
        self._tracks_cgroups, self._cgroups = options.tracking == "cgroup", contextlib.ExitStack()
        plugin = "cgroup/v1" if self._tracks_cgroups or packages.IS_OLD else "disabled"  # 22.05 needs one.
        (folder / "cgroup.conf").write_text(f"CgroupPlugin={plugin}\nCgroupMountpoint={folder}\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

    def start(self) -> None:
        folder = self.folder
        if self._tracks_cgroups:
            (group,) = self._cgroups.enter_context(cgroups.private(["freezer"]))
            (folder / "freezer").symlink_to(group)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
        self._start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        until((folder / "munge").exists, self.logs)
        self._start("slurmctld", "slurmctld", "-D")
        until(lambda: "UP" in self.ask("scontrol", "ping"), self.logs)
        for name in self.nodes:
            self._start(name, "slurmd", "-D", "-N", name, "-d", f"{self._root}/sbin/slurmstepd")
        idle = ("sinfo", "--noheader", "--partition=low", "--states=idle", "--responding", "--format=%D")
        until(lambda: self.ask(*idle).strip() == str(len(self.nodes)), self.logs, period=0.1)

    def ask(self, program: str, *words: str) -> str:
        done = subprocess.run([self.bin / program, *words], env=self.variables, capture_output=True)
        return done.stdout.decode(errors="replace")

    def processes(self) -> list[psutil.Process]:
        """All that has been started with this cluster's variables: its daemons, its jobs and its clients."""
        found = psutil.process_iter(["environ"])
        return [each for each in found if self.variables.items() <= (each.info["environ"] or {}).items()]

    def logs(self) -> str:
        return "".join(f"{log.name}:\n{log.read_text()[-3000:]}" for log in sorted(self.folder.glob("*.log")))

    def close(self) -> None:
        def kill_all() -> bool:
            for each in (found := self.processes()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            return not found

        until(kill_all, "the cluster's processes to end")
        for daemon in self.daemons.values():
            daemon.kill()
            daemon.wait()
        self._cgroups.close()

    def _start(self, name: str, program: str, *words: str) -> None:
        with open(self.folder / f"{name}.log", "ab") as log:
            self.daemons[name] = subprocess.Popen(
                [self._root / "sbin" / program, *words],
                env={**self.variables, "PATH": os.defpath},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
