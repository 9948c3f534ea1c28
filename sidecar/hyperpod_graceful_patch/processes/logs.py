"""Reads a worker's log, which is there only with --tee or --redirects."""

import os
from collections.abc import Iterable

from .. import log

_MOST_BYTES = 8192
_MOST_LINES = 10  # From each stream.


def last_lines(paths: Iterable[str]) -> tuple[str, ...]:
    lines: list[str] = []
    for path in paths:
        with log.suppress(OSError), open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_BYTES))
            lines += file.read(_MOST_BYTES).decode(errors="replace").splitlines()[-_MOST_LINES:]
    return tuple(line[:300] for line in lines)
