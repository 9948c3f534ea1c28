"""Tells the parent who this process is. Every rank loads this, so it uses only Python's C modules."""

from __future__ import annotations

import _json
import _socket
import os
import sys
import time

from .. import log, variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The keys of rank_link.Announce, and the variables that they come from.
_NUMBERS = {"rank": "RANK", "world": "WORLD_SIZE", "localRank": "LOCAL_RANK"}
_TEXTS = {"launch": "TORCHELASTIC_ERROR_FILE"}
_ANSWER_SECONDS = 1.0
_IMPORTING_PERIOD = 10.0
_LOADING_SECONDS = 600.0


def start() -> None:
    if "RANK" in os.environ or "LOCAL_RANK" in os.environ:
        _announce("started")
        sys.meta_path.insert(0, _ImportWatch())


def follow_process_group(c10d: Any) -> None:
    """Every way to make or destroy torch's default process group ends in the function that this wraps."""
    update = getattr(c10d, "_update_default_pg", None)

    def update_and_announce(group: Any, *args: Any, **kwargs: Any) -> None:
        update(group, *args, **kwargs)  # type: ignore[misc]
        if hasattr(group, "rank"):
            _announce("joined", rank=group.rank(), world=group.size())
        else:
            _announce("left")

    if update:
        c10d._update_default_pg = update_and_announce


def deliver(line: bytes) -> None:
    """Sends one message, and waits until the parent has handled it. It never raises."""
    connection = None
    try:
        connection = _socket.socket(_socket.AF_UNIX)
        connection.settimeout(_ANSWER_SECONDS)
        connection.connect("\0" + os.environ[variables.RANK_SOCKET])
        connection.sendall(line, _socket.MSG_NOSIGNAL)
        connection.shutdown(_socket.SHUT_WR)
        connection.recv(1)
    except (OSError, KeyError):
        log.ignored()
    finally:
        if connection:
            connection.close()


def _announce(stage: str, **known: int) -> None:
    given = {key: os.environ.get(name, "") for key, name in _NUMBERS.items()}
    numbers = {key: int(text) for key, text in given.items() if text.isdecimal()} | known
    texts = {key: os.environ[name] for key, name in _TEXTS.items() if name in os.environ}
    fields = [f'"{key}": {number}' for key, number in numbers.items()]
    fields += [f'"{key}": {_json.encode_basestring_ascii(text)}' for key, text in texts.items()]
    head = f'"type": "announce", "stage": "{stage}"'
    deliver(("{" + ", ".join([head, *fields]) + "}\n").encode())


class _ImportWatch:
    """Finds no module. It says that the script is still loading, so that it is not yet called unprotected."""

    def __init__(self) -> None:
        self._started = self._announced = time.monotonic()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._announced + _IMPORTING_PERIOD < (now := time.monotonic()) < self._started + _LOADING_SECONDS:
            self._announced = now
            _announce("importing")
