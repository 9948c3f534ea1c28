"""What a script gets from `import hyperpod_graceful_rank`."""

import atexit as _atexit
import os as _os
import sys as _sys

from ..core.agreement import Stage as _Stage
from . import client as _client

__all__ = ["should_stop"]

_LOOP = "loop"


def should_stop() -> bool:
    """Whether to save and exit now. Call it once a step on every rank; all get True at the same step."""
    client = _client.current()
    if client is None:
        return False
    if not client.in_loop:
        client.enter(_LOOP, *_rank_and_world(), _Stage.TRAINING)
        _atexit.register(_finish, client)
    if client.framework != _LOOP:  # a framework's loop saves and stops by itself
        return False
    if not client.ending and (due := client.at_safe_point()):
        client.ending = any(request.stop for request in due)
        client.decline([request for request in due if not request.stop], "its own loop saves only to stop")
        client.take(due)
    return client.ending


def _rank_and_world() -> tuple[int, int]:
    distributed = _sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(_os.environ.get("RANK", 0)), int(_os.environ.get("WORLD_SIZE", 1))


def _finish(client: _client.RankClient) -> None:
    """Only the script knows its last step. One that exits without being told to stop has reached it."""
    if client.in_loop and not client.ending:
        client.finish()
