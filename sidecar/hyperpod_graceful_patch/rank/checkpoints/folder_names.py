"""Whether a script or its shell made up the name of its output folder, or the user chose it."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# A date with a time of day, or seconds since 1970. A date alone is as likely to be typed.
_TIME_STAMP = re.compile(r"(?:(?:[A-Z][a-z]{2})?\d+[-_.:T ]?){2,}")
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
        return cls(source, "\n".join([*sys.argv, *os.environ.values()]))


def is_made_up(now: Path, earlier: Path, typed: Typed) -> bool:
    """Whether the paths differ only in time stamps and version counters that the user did not type."""
    pairs = [(new, old) for new, old in zip(now.parts, earlier.parts, strict=True) if new != old]
    return all(_part_is_made_up(new, old, typed) for new, old in pairs)


def _part_is_made_up(new: str, old: str, typed: Typed) -> bool:
    if _holds(typed.source, new):
        return False
    if _without_stamps(new) == _without_stamps(old):
        return True
    counted = _COUNTER.sub("*", _without_stamps(new)) == _COUNTER.sub("*", _without_stamps(old))
    return counted and not _holds(typed.expanded, new)


def _without_stamps(name: str) -> str:
    def replace(found: re.Match[str]) -> str:
        text = found[0].rstrip("-_.:T ")
        is_stamp = sum(map(str.isdigit, text)) >= _STAMP_DIGITS and not _DATE.fullmatch(text)
        return "*" if is_stamp else found[0]

    return _TIME_STAMP.sub(replace, name)


def _holds(text: str, name: str) -> bool:
    return re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", text) is not None


def _text_of(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE:
            return os.fsdecode(Path(path).read_bytes())
    return ""


def _shell_scripts() -> Iterator[str]:
    """The texts that the shells above this process were given with -c."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            yield from (word for word in words if " " in word)
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
