"""The files through which the patch meets the entrypoint and the hooks. All of it is best effort."""

import contextlib
import os
import time

from ..protocol import pod_files
from . import proc


class StateFolder:
    def __init__(self, path: str | None) -> None:
        self._path = path

    def register(self) -> bool:
        """Announces the supervisor, then tells whether termination began before it came.

        The entrypoint does the same two steps in the other order, so one of us sees the other.
        """
        # A container that has been restarted finds its predecessor's files.
        for stale in (pod_files.RESULT, pod_files.HOOK, pod_files.STOCK):
            self.remove(stale)
        me = proc.find(os.getpid())
        self.write(pod_files.AGENT, f"{me.identity if me else ''}\n")
        self._prepare(pod_files.RESULT, " " * 4096)  # The volume may be full by the time that it is needed.
        return any(self.age(name) is not None for name in (pod_files.STOP, pod_files.POD_GOING))

    def step_aside(self, why: str) -> None:
        self.write(pod_files.STOCK, why)
        self.remove(pod_files.AGENT)

    def age(self, name: str) -> float | None:
        if self._path:
            with contextlib.suppress(OSError):
                return max(0.0, time.time() - os.stat(f"{self._path}/{name}").st_mtime)
        return None

    def read(self, name: str) -> str | None:
        if self._path:
            with contextlib.suppress(OSError), open(f"{self._path}/{name}") as file:
                return file.read()
        return None

    def write(self, name: str, text: str) -> None:
        """Readers see all of it or none."""
        if self._path and self._prepare(name, text):
            with contextlib.suppress(OSError):
                os.replace(f"{self._path}/{name}.new", f"{self._path}/{name}")

    def _prepare(self, name: str, text: str) -> bool:
        # The file is cut only after the write, so that space which an earlier call took is used again.
        if self._path:
            with contextlib.suppress(OSError):
                with open(os.open(f"{self._path}/{name}.new", os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
                    file.write(text)
                    file.truncate()
                return True
        return False

    def remove(self, name: str) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._path}/{name}")
