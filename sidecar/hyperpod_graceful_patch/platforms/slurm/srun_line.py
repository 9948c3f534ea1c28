"""Rewrites srun's arguments, so that each task starts below a parent."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from . import options
from .environment import PATCH

IN_CONTAINER = "/opt/hyperpod-graceful/patch"

# $0 is launch.sh. Like Slurm, the shell is to look for the command in the working directory last.
_TASK = (
    'command -v "$1" >/dev/null || [ ! -x "./$1" ] || set -- "./$@"; '
    '[ ! -r "$0" ] || . "${0%/*}/platforms/slurm/task.sh"; '
    '[ "$SLURM_LOCALID" != 0 ] || '
    'echo "[hyperpod-graceful] not protected: $SLURMD_NODENAME cannot read $0; running as stock" >&2; '
    'exec "$@"'
)
_OUT_OF_REACH = {"multi-prog": 3, "bcast": 2, "async": 0}  # With the shortest that each can be typed.


@dataclass(frozen=True)
class Wrapped:
    words: list[str]
    in_container: bool


class AsStock(Exception):
    """srun is to run as it was typed. The message, if there is one, says why that is unprotected."""


def wrap(words: list[str], environ: Mapping[str, str], program: str | None = None) -> Wrapped:
    found, at = options.read(words, options.SRUN, program)
    trains_nothing = (
        options.only_prints(found) or options.last(found, "test-only") or options.last(found, "pty")
    )
    if at == len(words) or trains_nothing:
        raise AsStock
    for name, shortest in _OUT_OF_REACH.items():
        if options.last(found, name, shortest=shortest):
            raise AsStock(f"we cannot wrap the tasks of srun --{name}")
    if ":" in words[at:]:
        raise AsStock("we cannot wrap the tasks of a heterogeneous step")

    def pyxis(name: str) -> str | None:
        option = options.last(found, f"container-{name}")
        return option.value if option else environ.get(f"PYXIS_CONTAINER_{name.upper()}")

    end = found[-1].words.stop if found else 0
    before, command, patch = words[:end], words[at:], PATCH
    if in_container := bool(pyxis("image") or pyxis("name")):
        if any(each in PATCH for each in ",:"):
            raise AsStock(f"Pyxis cannot mount {PATCH}")
        # Pyxis reads only the last --container-mounts.
        mounts = ",".join(filter(None, [pyxis("mounts"), f"{PATCH}:{IN_CONTAINER}:ro"]))
        before = options.without(before, found, "container-mounts")
        before, patch = [*before, f"--container-mounts={mounts}"], IN_CONTAINER
    if not ("SLURM_JOB_ID" in environ or "SLURM_JOB_NAME" in environ):  # It would be named after our shell.
        before = [f"--job-name={os.path.basename(command[0])}", *before]
    return Wrapped([*before, "/bin/sh", "-c", _TASK, f"{patch}/launch.sh", *command], in_container)
