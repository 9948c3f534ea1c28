"""The sidecar's log: a line for each change, for people and for `status`."""

import os
import re
import time

from hyperpod_graceful_patch import log
from hyperpod_graceful_patch.protocol.codec import printable as printable

STATES = ("loading", "init", "ready", "running", "completed", "faulted", "stopping", "draining", "unpatched")
LINE = re.compile(r"^\d\d:\d\d:\d\d (?P<word>[a-z]+) +(?P<text>.*)$", re.MULTILINE)


def note(word: str, text: str, at: float | None = None) -> None:
    line = f"{time.strftime('%H:%M:%S', time.gmtime(at))} {word:<9} {text}"[:500]
    with log.suppress(OSError):
        os.write(1, f"{printable(line)}\n".encode())
