"""Wraps other people's functions, all of them or none."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]


class Hooks:
    """Collects changes, and makes them only once every one of them has been found possible."""

    def __init__(self) -> None:
        self._changes: list[tuple[Any, str, Any]] = []

    def require(self, owner: Any, name: str, *uses: str) -> Any:
        """The owner's attribute. If it is a function, each of `uses` must be a name in its code."""
        label = f"{owner.__name__}.{name}"
        if not hasattr(owner, name):
            raise LookupError(f"no {label}")
        found = getattr(owner, name)
        for attribute in uses:
            code = inspect.unwrap(found).__code__
            if attribute not in (*code.co_names, *code.co_varnames):
                raise LookupError(f"{label} does not use {attribute}")
        return found

    def around(self, owner: Any, name: str, hook: Callable[..., Any], *uses: str) -> None:
        """`hook` is called in place of the function, with the function as its first argument."""
        original = self.require(owner, name, *uses)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        self.assign(owner, name, wrapper)

    def assign(self, owner: Any, name: str, value: Any) -> None:
        self._changes.append((owner, name, value))

    def install(self) -> None:
        for owner, name, value in self._changes:
            setattr(owner, name, value)
