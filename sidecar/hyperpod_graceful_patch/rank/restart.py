"""Starts this rank's script again in the same process, so that no launcher sees a failure or spends a retry.

Every rank loads this, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys

from .. import log, variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any, NoReturn

# Lightning's first process starts the other ranks unless it finds these, and they are still there.
_PLACE = ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PATCH = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Start:
    """How this process began."""

    number = 0  # of restarts so far
    plan = ""  # what the last one was for
    environ: dict[str, str] | None = None
    folder = ""


def note_start() -> None:
    number, _, Start.plan = os.environ.pop(variables.RESTART, "0").partition(" ")
    Start.number, Start.environ = int(number), dict(os.environ)
    try:
        Start.folder = os.getcwd()
    except OSError:
        log.ignored()
        Start.environ = None


def given_variables() -> Mapping[str, str]:
    """As the user gave them. A script also keeps in its variables what it has made up, such as a seed."""
    return Start.environ or os.environ


def is_possible() -> bool:
    """A child of multiprocessing got its work through a pipe, and so did a script on standard input."""
    processes = sys.modules.get("multiprocessing")
    is_child = processes is not None and processes.parent_process() is not None
    return Start.environ is not None and not is_child and sys.argv[0] not in ("", "-")


def pythonpath_for(environ: Mapping[Any, Any]) -> str:
    """The PYTHONPATH with which a child loads this module too. sitecustomize takes our entries out again."""
    boot, placeholder = os.path.join(_PATCH, "boot"), os.path.join(os.path.dirname(_PATCH), "no-pythonpath")
    return f"{boot}{os.pathsep}{environ.get('PYTHONPATH') or placeholder}"


def restart(plan: str) -> NoReturn:
    """Works from any thread."""
    environ = {**(Start.environ or {}), **{name: os.environ[name] for name in _PLACE if name in os.environ}}
    environ |= {variables.RESTART: f"{Start.number + 1} {plan}", "PYTHONPATH": pythonpath_for(environ)}
    for name in os.listdir("/proc/self/fd"):  # A device's memory is freed only when its files are closed.
        with log.suppress(OSError):
            os.set_inheritable(int(name), int(name) < 3)
    os.chdir(Start.folder)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environ)


def keep_rendezvous_apart(c10d: Any) -> None:
    """The launcher's store still holds the addresses that the ranks had before the restart."""
    if not Start.number:
        return
    rendezvous = c10d.rendezvous

    def prefixed(*args: Any, **kwargs: Any) -> Any:
        for store, rank, world in rendezvous(*args, **kwargs):
            yield c10d.PrefixStore(f"hyperpod-graceful-{Start.number}", store), rank, world

    c10d.rendezvous = prefixed
