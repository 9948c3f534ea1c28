"""Checks and replaces parts of a framework."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


class Unsupported(Exception):
    """The framework is not as its adapter knows it."""


def require_version(version: str, oldest: tuple[int, int], newest_major: int) -> None:
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not oldest <= numbers < (newest_major + 1,):
        raise Unsupported(f"version {version} is not among {oldest[0]}.{oldest[1]} to {newest_major}.x")


def require(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise Unsupported(f"this version has no {owner.__name__}.{name}")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets the attribute for a while. On an instance it hides the method, also a subclass's own."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            vars(owner).pop(name, None)
        else:
            setattr(owner, name, before)
