"""The files through which the parent meets our scripts around it. All of it is best effort."""

import os
import time

from .. import log
from ..processes import proc
from ..protocol import pod_files


class StateFolder:
    def __init__(self, path: str | None) -> None:
        self._path = path or os.devnull

    def register(self) -> None:
        if me := proc.find(os.getpid()):
            self.write(pod_files.PARENT, f"{me.identity}\n")

    def age(self, name: str) -> float | None:
        try:
            return max(0.0, time.time() - os.stat(f"{self._path}/{name}").st_mtime)
        except OSError:
            return None

    def read(self, name: str) -> str | None:
        with log.suppress(OSError), open(f"{self._path}/{name}") as file:
            return file.read()
        return None

    def write(self, name: str, text: str) -> None:
        with log.suppress(OSError), open(f"{self._path}/{name}", "w") as file:
            file.write(text)

    def remove(self, name: str) -> None:
        with log.suppress(OSError):
            os.unlink(f"{self._path}/{name}")
