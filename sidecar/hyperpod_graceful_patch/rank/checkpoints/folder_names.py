"""Whether a script or its shell made up the name of its output folder, or the user chose it."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ... import log
from ..restart import given_variables

# Seconds since 1970, or a time of day with the date before it. A date alone is as likely to be typed.
_TIME_STAMP = re.compile(r"(?:[A-Z][a-z]{2}|(?<![a-z\d]))\d+(?:[-_.:T /]\d+)*")
_STAMP_DIGITS = 8
_DATE = re.compile(r"\d{4}[-_.]?\d\d[-_.]?\d\d")
_COUNTER = re.compile(r"\d+")
_LARGEST_FILE = 1024 * 1024


@dataclass(frozen=True)
class Typed:
    """Where the user may have typed a name."""

    source: str = ""  # scripts and configuration files, in which a name stands as it was typed
    expanded: str = ""  # arguments and variables, into which a shell may have put the time

    @classmethod
    def by_user(cls) -> "Typed":
        files = (word.rpartition("=")[2] for word in sys.argv)
        source = "\n".join([*map(_text_of, files), *_shell_scripts()])
        values = (each for each in given_variables().values() if " " not in each)
        return cls(source, "\n".join([*sys.argv, *values]))


def is_made_up(now: Path, earlier: Path, typed: Typed) -> bool:
    """Whether the paths differ only in time stamps and version counters that the user did not type."""
    names = [new for new, old in zip(now.parts, earlier.parts, strict=True) if new != old]
    if any(_holds(typed.source, name) for name in names):
        return False
    new, old = _without_stamps(str(now)), _without_stamps(str(earlier))
    if new == old:
        return True
    counted = _COUNTER.sub("*", new) == _COUNTER.sub("*", old)
    return counted and not any(_holds(typed.expanded, name) for name in names)


def may_be_made_up(name: str, typed: Typed) -> bool:
    is_counted = _COUNTER.search(name) and not _holds(typed.expanded, name)
    return bool(is_counted or _without_stamps(name) != name) and not _holds(typed.source, name)


def are_alike(first: str, second: str) -> bool:
    return _COUNTER.sub("*", _without_stamps(first)) == _COUNTER.sub("*", _without_stamps(second))


def _without_stamps(name: str) -> str:
    def replace(found: re.Match[str]) -> str:
        is_stamp = sum(map(str.isdigit, found[0])) >= _STAMP_DIGITS and not _DATE.fullmatch(found[0])
        return "*" if is_stamp else found[0]

    return _TIME_STAMP.sub(replace, name)


def _holds(text: str, name: str) -> bool:
    return re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", text) is not None


def _text_of(path: str) -> str:
    with log.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE:
            return os.fsdecode(Path(path).read_bytes())
    return ""


def _shell_scripts() -> Iterator[str]:
    """The texts that the shells above this process were given with -c."""
    pid = os.getppid()
    with log.suppress(OSError):
        while pid:
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            yield from (word for word in words if " " in word)
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
