"""Stand-ins for the launchers, first on PATH, for scripts that overwrite PYTHONPATH before they call one."""

import contextlib
import os

from ...launchers.programs import LAUNCHERS

_SHIM = os.path.join(
    os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))), "bin/launcher"
)


def path_with_shims(environ: dict[str, str], state: str | None) -> dict[str, str]:
    """The PATH to set, if any. A missing launcher gets no shim, as scripts may test for it."""
    folders = environ.get("PATH", "").split(os.pathsep)
    names = [name for name in LAUNCHERS if any(os.access(f"{each}/{name}", os.X_OK) for each in folders)]
    if not (state and names and os.access(_SHIM, os.X_OK)):
        return {}
    try:
        os.makedirs(f"{state}/bin", exist_ok=True)
        for name in names:
            with contextlib.suppress(FileExistsError):  # The container has been restarted.
                os.symlink(_SHIM, f"{state}/bin/{name}")
    except OSError:
        return {}
    return {"PATH": os.pathsep.join([f"{state}/bin", *folders])}
