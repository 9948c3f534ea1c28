"""What the script's hooks do at the start of an epoch, which decides whether a resume runs them again."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .... import log
from . import attributes, plain
from .script_state import BUDGET
from .training import Stored, TrainingState

_MORE_THAN_A_LINE = 1024  # bytes, as a progress bar or a log writes


@contextlib.contextmanager
def watching(state: TrainingState, found: Stored) -> Iterator[None]:
    """Notes in `found` what the hooks make that no file can hold, and whether they write to one."""
    glance, installed, written = state.glance(), _installed(state), _bytes_written()
    yield
    found["writes"] = _bytes_written() - written > _MORE_THAN_A_LINE
    holders = state.find().holders
    values = {key: vars(holders[key[0]])[key[1]] for key in attributes.set_between(glance, state.glance())}
    made = [
        key
        for key, each in values.items()
        if each is not None and plain.encode_if_plain(each, BUDGET) is None
    ]
    found["made"] = [".".join(key) for key in made]
    if installed != _installed(state):
        found["made"].append("hooks or optimizers")


def is_needed(state: TrainingState, found: Stored) -> bool:
    """Whether the hooks made something that this start lacks. State files of 0.3.0 do not say."""
    return "made" not in found or not set(found["made"]) <= state.find().holders.keys()


def _installed(state: TrainingState) -> list[Any]:
    return [state.structure(), *state.optimizers(), *state.parts.schedulers()]


def _bytes_written() -> int:
    with log.suppress(OSError):
        return int(Path("/proc/thread-self/io").read_text().split()[3])
    return 0
