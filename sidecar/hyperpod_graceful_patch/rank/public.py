"""What a script gets from `import hyperpod_graceful_rank`."""

import functools
import operator
import os
from typing import TYPE_CHECKING, Any

from . import client
from .frameworks.own_loop.loop import OwnLoop

if TYPE_CHECKING:
    from .frameworks.resumable.run import Run

__all__ = ["latest", "resumable", "saved", "should_save", "should_stop"]


def resumable(folder: "str | os.PathLike[str]", /, **objects: Any) -> "Run":
    """Has the objects saved into the folder, and loaded from it in a resume. Call it on every rank.

    Each is a dict, or has `state_dict` and `load_state_dict`. The result gives the epochs and the batches.
    """
    from .frameworks.resumable.run import Run  # A loop that saves for itself does not pay for this import.

    return Run(os.path.abspath(folder), objects)


def should_save() -> bool:
    """Whether to save now. Call it once a step on every rank; all get True at the same step."""
    loop = _loop(os.getpid())
    return loop is not None and loop.should_save()


def saved(step: int, path: "str | os.PathLike[str]") -> None:
    """Call it on every rank after any save. It marks the checkpoint as whole, and in a drain exits 143."""
    step, path = operator.index(step), os.path.abspath(path)
    if loop := _loop(os.getpid()):
        loop.saved(step, path)


def latest(folder: "str | os.PathLike[str]") -> tuple[int, str] | None:
    """The step and the path of this run's newest whole checkpoint there. Call it on every rank."""
    folder = os.path.abspath(folder)
    loop = _loop(os.getpid())
    return loop.latest(folder) if loop else None


def should_stop() -> bool:
    """Whether to save and exit now. Call it once a step on every rank; all get True at the same step."""
    loop = _loop(os.getpid())
    return loop is not None and loop.should_stop()


@functools.cache
def _loop(_pid: int) -> OwnLoop | None:
    """None if there is no supervisor. A forked child does not inherit its parent's."""
    found = client.current()
    return OwnLoop(found) if found else None
