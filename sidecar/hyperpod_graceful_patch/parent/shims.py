"""Stand-ins for the launchers, first on PATH, for scripts that overwrite PYTHONPATH before they call one."""

import os

from .. import log, variables
from ..launchers.programs import LAUNCHERS

_SHIM = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "bin/launcher")


class Shims:
    """A missing launcher gets no shim, since scripts may test for it before they install it."""

    def __init__(self, environ: dict[str, str], name: str) -> None:
        self.folder, self.variables = "", dict[str, str]()
        path = environ.get("PATH", "").split(os.pathsep)
        names = [each for each in LAUNCHERS if any(os.access(f"{to}/{each}", os.X_OK) for to in path)]
        if not (names and os.access(_SHIM, os.X_OK)):
            return
        folder = os.path.join(environ.get(variables.STATE) or environ.get("TMPDIR") or "/tmp", name)
        with log.suppress(OSError):
            os.mkdir(folder, 0o755)
            self.folder = folder
            for each in names:
                os.symlink(_SHIM, f"{folder}/{each}")
            self.variables = {"PATH": os.pathsep.join([folder, *path])}

    def remove(self) -> None:
        if self.folder:
            with log.suppress(OSError):
                for each in os.listdir(self.folder):
                    os.unlink(f"{self.folder}/{each}")
                os.rmdir(self.folder)
