"""What we add to a batch script's environment, and how a step or a new job gets rid of it."""

import os
import shlex
import shutil
import signal
from collections.abc import Mapping
from typing import NoReturn

from ... import variables

HERE = os.path.dirname(os.path.abspath(__file__))
PATCH = os.path.dirname(os.path.dirname(HERE))

_FIRST, _BASH_ENV = os.path.join(HERE, "first"), os.path.join(HERE, "bash_env.sh")
_OURS = "HYPERPOD_GRACEFUL_"
SETTINGS = (
    *(variables.DRAIN_TIMEOUT, variables.DRAIN_SIGNAL, variables.GANG, variables.STAY_TIMEOUT),
    *(variables.CHECKPOINT, variables.CHECKPOINT_EVERY, variables.RUN_ID, variables.LOG),
    *(variables.LINK_PORT, variables.LINK_SECRET, variables.JOB, variables.CHECKPOINT_ON_FAILURE),
)


def for_script(environ: Mapping[str, str]) -> dict[str, str]:
    """With our srun in place of Slurm's."""
    added = {
        "PATH": os.pathsep.join([_FIRST, environ.get("PATH", os.defpath)]),
        "BASH_ENV": _BASH_ENV,
        variables.THEIR_BASH_ENV: environ.get("BASH_ENV", ""),
        variables.REAL_SRUN: real_program("srun", environ) or "",
    }
    return {**environ, **added}


def stock(environ: Mapping[str, str]) -> dict[str, str]:
    """As it would be without us."""
    kept = {
        name: value for name, value in environ.items() if not name.startswith((_OURS, variables.FOR_TASKS))
    }
    shims = environ.get(variables.RANK_SOCKET)
    if "PATH" in kept:
        folders = kept["PATH"].split(os.pathsep)
        theirs = [each for each in folders if each != _FIRST and os.path.basename(each) != (shims or None)]
        kept["PATH"] = os.pathsep.join(theirs)
    if kept.get("BASH_ENV") == _BASH_ENV:
        del kept["BASH_ENV"]
        kept.update({"BASH_ENV": before} if (before := environ.get(variables.THEIR_BASH_ENV)) else {})
    boot, nothing = os.path.join(PATCH, "boot"), os.path.join(os.path.dirname(PATCH), "recorded-pythonpath")
    if boot in (entries := kept.get("PYTHONPATH", "").split(os.pathsep)) or nothing in entries:
        kept["PYTHONPATH"] = os.pathsep.join(
            "" if each == nothing else each for each in entries if each != boot
        )
        if not kept["PYTHONPATH"]:
            del kept["PYTHONPATH"]
    return kept


def real_program(name: str, environ: Mapping[str, str]) -> str | None:
    folders = [stock(environ).get("PATH", os.defpath), environ.get(variables.SLURM_BIN)]
    return shutil.which(name, path=os.pathsep.join(filter(None, folders)))


def become(words: list[str], environ: dict[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would pass that on.
        signal.signal(number, signal.SIG_DFL)
    os.execve(words[0], [os.path.basename(words[0]), *words[1:]], environ)


def exports(values: Mapping[str, str]) -> str:
    """A line of shell."""
    return "export " + " ".join(f"{name}={shlex.quote(value)}" for name, value in values.items())


def settings(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in SETTINGS if name in environ}
