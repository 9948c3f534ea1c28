"""Checks that a library still has the names that we lean on, before a loop is protected."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ... import log
from ..errors import Unsupported

Version = tuple[int, ...]
# For each "module" or "module:Class", its names with spaces between them. "self.x" is an attribute that the
# class's methods set on an instance. With "a|b" either name serves.
Names = dict[str, str]


@dataclass(frozen=True)
class Internals:
    package: str
    names: Names
    since: dict[Version, Names] = field(default_factory=dict)  # for names that older versions lack
    oldest: Version = (0,)
    newest_major: int | None = None

    def verify(self) -> None:
        """Raises Unsupported, naming the version or the first name that is missing."""
        self.verify_version()
        if name := next(self.missing(), None):
            raise Unsupported(f"{self.package} {self._version()} has no {name}")

    def verify_version(self) -> None:
        version = self._version()
        if self.newest_major and not self.oldest <= _numbers(version) < (self.newest_major + 1,):
            oldest = ".".join(map(str, self.oldest))
            raise Unsupported(f"version {version} is not among {oldest} to {self.newest_major}.x")

    def missing(self) -> Iterator[str]:
        now = _numbers(self._version())
        for names in (self.names, *(each for version, each in self.since.items() if version <= now)):
            for path, words in names.items():
                try:
                    owner = pkgutil.resolve_name(f"{path}:" if ":" not in path else path)
                except (ImportError, AttributeError):
                    log.ignored()
                    yield path
                    continue
                for word in words.split():
                    if not any(_has(owner, name) for name in word.split("|")):
                        yield f"{path.rpartition(':')[2]}.{word.replace('self.', '')}"

    def _version(self) -> str:
        return str(importlib.import_module(self.package).__version__)


def _numbers(version: str) -> Version:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _has(owner: Any, name: str) -> bool:
    first, _, rest = name.partition(".")
    if first == "self":
        return any(rest in names for names in _names_in_methods(owner))
    return hasattr(owner, first) and (not rest or _has(getattr(owner, first), rest))


def _names_in_methods(kind: type) -> Iterator[tuple[str, ...]]:
    """There is no instance yet, so the class's own code has to show which attributes one will have."""
    for member in (each for base in kind.__mro__ for each in vars(base).values()):
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if inspect.isfunction(function):
            yield getattr(inspect.unwrap(function), "__code__", function.__code__).co_names
