"""Reads processes from /proc. Any of them can vanish at any moment, so nothing here raises."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    session: int
    started: int  # clock ticks since boot: with the pid, it names one process for ever
    name: str

    @property
    def identity(self) -> str:
        return f"{self.pid} {self.started}"

    def alive(self) -> bool:
        now = find(self.pid)
        return now is not None and now.started == self.started

    def send(self, number: int) -> None:
        if self.alive():
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def catches(self, number: int) -> bool:
        return self._in_mask(b"SigCgt:", number)

    def ignores(self, number: int) -> bool:
        return self._in_mask(b"SigIgn:", number)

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
    if len(fields) < 20 or (fields[0] in b"ZX" and int(fields[17]) <= 1):  # a zombie with no threads
        return None
    name = head.partition(b"(")[2].decode(errors="replace")
    return Process(pid, int(fields[1]), int(fields[3]), int(fields[19]), name)


def identified(identity: str | None) -> Process | None:
    pid = (identity or "").partition(" ")[0]
    process = find(int(pid)) if pid.isdigit() else None
    return process if process and process.identity == (identity or "").strip() else None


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
