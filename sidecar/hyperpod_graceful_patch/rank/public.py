"""What a script gets from `import hyperpod_graceful_rank`."""

import atexit as _atexit
import os as _os
import sys as _sys

from ..core.agreement import Stage as _Stage
from . import member as _member

__all__ = ["should_stop"]

_LOOP = "loop"


def should_stop() -> bool:
    """Whether to save and exit now. Call it once a step on every rank; all get True at the same step."""
    member = _member.current()
    if member is None:
        return False
    if not member.in_loop:
        member.enter(_LOOP, *_rank_and_world(), _Stage.TRAINING)
        _atexit.register(_finish, member)
    if member.framework != _LOOP:  # a framework's loop saves and stops by itself
        return False
    if not member.ending and (due := member.reach()):
        member.ending = any(request.stop for request in due)
        member.decline([request for request in due if not request.stop], "its own loop saves only to stop")
        member.take(due)
    return member.ending


def _rank_and_world() -> tuple[int, int]:
    distributed = _sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(_os.environ.get("RANK", 0)), int(_os.environ.get("WORLD_SIZE", 1))


def _finish(member: _member.Member) -> None:
    """Only the script knows its last step. One that exits without being told to stop has reached it."""
    if member.in_loop and not member.ending:
        member.finish()
