"""What a rank reads from torch.distributed, without importing torch for a script that has not."""

import os
import sys
from typing import Any

from .. import log

_DEFAULT_TIMEOUT = 1800.0  # as for torch's own collectives


def distributed() -> Any:
    """torch.distributed once the script has joined a process group, and otherwise None."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def rank_and_world() -> tuple[int, int]:
    if group := distributed():
        return group.get_rank(), group.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def collective_timeout() -> float:
    """The seconds for which the script lets a rank be late for a collective."""
    if not (group := distributed()):
        return _DEFAULT_TIMEOUT
    try:
        world = group.group.WORLD
        backends = [world._get_backend(device) for device in world._device_types]
        return float(min(backend.options._timeout.total_seconds() for backend in backends))
    except (AttributeError, RuntimeError, ValueError):  # Some backends hide their timeout.
        log.ignored()
        return _DEFAULT_TIMEOUT
