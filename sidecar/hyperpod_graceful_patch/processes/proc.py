"""Reads processes from /proc. Any of them can vanish at any moment, so nothing here raises."""

import os
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from .. import log

_PF_FORKNOEXEC = 0x40


@dataclass(frozen=True)
class Usage:
    """What a process has used so far, by itself and through the children that it has waited for."""

    cpu_seconds: float
    childrens_cpu_seconds: float
    bytes_read: int
    childrens_bytes_read: int
    all_bytes_written: int


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int = field(compare=False)
    session: int = field(compare=False)
    started: int  # In clock ticks since boot. With the pid, it names one process for ever.
    name: str = field(compare=False)

    @property
    def identity(self) -> str:
        return f"{self.pid} {self.started}"

    def alive(self) -> bool:
        now = find(self.pid)
        return now is not None and now.started == self.started

    def send(self, number: int) -> None:
        if self.alive():
            with log.suppress(OSError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send(signal.SIGKILL if self.ignores(signal.SIGTERM) else signal.SIGTERM)

    def catches(self, number: int) -> bool:
        return self._in_mask(b"SigCgt:", number)

    def ignores(self, number: int) -> bool:
        return self._in_mask(b"SigIgn:", number)

    def is_stopped(self) -> bool:
        return _stat(self.pid)[:1] in ([b"T"], [b"t"])

    def exit_code(self) -> int | None:
        """The code as subprocess gives it. It can be read only between the exit and the parent's wait."""
        fields = _stat(self.pid)
        if len(fields) < 50 or fields[0] != b"Z" or int(fields[19]) != self.started:
            return None
        return os.waitstatus_to_exitcode(int(fields[49]))

    def usage(self) -> "Usage":
        ticks = [int(each) / os.sysconf("SC_CLK_TCK") for each in _stat(self.pid)[11:15]]
        # A thread's counters are its own, while those of the process include its finished children's.
        own = sum(_io(self.pid, f"task/{thread}/io")[0] for thread in _entries(self.pid, "task"))
        read, written = _io(self.pid, "io")
        return Usage(sum(ticks[:2]), sum(ticks[2:]), own, max(0, read - own), written)

    def blocked_in(self) -> str:
        """The kernel function that its main thread sleeps in, if the kernel tells."""
        return _read(self.pid, "wchan").decode(errors="replace")

    def is_fork(self) -> bool:
        """Whether it still runs its parent's program."""
        return any(int(flags) & _PF_FORKNOEXEC for flags in _stat(self.pid)[6:7])

    def has_thread(self, prefix: bytes) -> bool:
        names = (_read(self.pid, f"task/{thread}/comm") for thread in _entries(self.pid, "task"))
        return any(name.startswith(prefix) for name in names)

    def variable(self, name: str) -> bytes:
        """Its value when the program started."""
        return (b"\0" + _read(self.pid, "environ")).partition(f"\0{name}=".encode())[2].partition(b"\0")[0]

    def environment(self) -> dict[str, str]:
        """As it was when the program started."""
        pairs = (entry.partition("=") for entry in os.fsdecode(_read(self.pid, "environ")).split("\0"))
        return {name: value for name, _, value in pairs}

    def has_loaded(self, library: str) -> bool:
        return library.encode() in _read(self.pid, "maps")

    def open_pipes(self) -> set[str]:
        """The pipes that it has open beside its standard streams."""
        numbers = (int(entry) for entry in _entries(self.pid, "fd"))
        return {pipe for number in numbers if number > 2 and (pipe := self.pipe(number))}

    def program(self) -> str:
        return os.path.basename(_link(self.pid, "exe")) or self.name

    def arguments(self) -> list[str]:
        return os.fsdecode(_read(self.pid, "cmdline")).split("\0")

    def has_variable(self, name: str) -> bool:
        return f"\0{name}=".encode() in b"\0" + _read(self.pid, "environ")

    def pipe(self, descriptor: int) -> str | None:
        target = _link(self.pid, f"fd/{descriptor}")
        return target if target.startswith("pipe:") else None

    def _in_mask(self, label: bytes, number: int) -> bool:
        mask = _read(self.pid, "status").partition(label)[2].split(maxsplit=1)
        return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def find(pid: int) -> Process | None:
    """The process, unless it has ended."""
    head, _, tail = _read(pid, "stat").rpartition(b") ")
    fields = tail.split()
    if len(fields) < 20 or (fields[0] in b"ZX" and int(fields[17]) <= 1):  # It is a zombie.
        return None
    name = head.partition(b"(")[2].decode(errors="replace")
    return Process(pid, int(fields[1]), int(fields[3]), int(fields[19]), name)


def identified(identity: str | None) -> Process | None:
    pid = (identity or "").partition(" ")[0]
    process = find(int(pid)) if pid.isdigit() else None
    return process if process and process.identity == (identity or "").strip() else None


def now() -> int:
    """As in Process.started."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def everything() -> list[Process]:
    found = (find(int(entry)) for entry in os.listdir("/proc") if entry.isdigit())
    return [process for process in found if process]


def descendants(roots: Iterable[int], table: list[Process]) -> list[Process]:
    """Parents come before their children."""
    children: dict[int, list[Process]] = {}
    for process in table:
        children.setdefault(process.parent, []).append(process)
    found = [child for root in roots for child in children.pop(root, [])]
    for process in found:
        found += children.pop(process.pid, [])
    return found


def oom_kills() -> int:
    """How many processes of this container the kernel has killed for lack of memory."""
    groups = [line.split(":", 2) for line in os.fsdecode(_read(os.getpid(), "cgroup")).splitlines()]
    own = {controller: path for _, controller, path in groups}
    # A container sees its own cgroup at the root, unless it is privileged.
    for file in (
        f"{own.get('', '')}/memory.events",
        "/memory.events",
        f"/memory{own.get('memory', '')}/memory.oom_control",
        "/memory/memory.oom_control",
    ):
        with log.suppress(OSError, IndexError), open(f"/sys/fs/cgroup{file}") as counts:
            return int(counts.read().split("oom_kill ")[1].split()[0])
    return 0


def _stat(pid: int) -> list[bytes]:
    """The fields after the name."""
    return _read(pid, "stat").rpartition(b") ")[2].split()


def _io(pid: int, name: str) -> tuple[int, int]:
    words = _read(pid, name).split()
    return (int(words[1]), int(words[3])) if len(words) > 3 else (0, 0)  # These are rchar and wchar.


def _entries(pid: int, folder: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/{folder}")
    except OSError:
        return []


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _link(pid: int, name: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""
