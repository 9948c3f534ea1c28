"""Replaces parts of a framework."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets the attribute for a while. On an instance it hides the method, also a subclass's own."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if callable(value) and vars(owner).get(name) is not value:
            pass  # The script has put a function of its own there meanwhile.
        elif before is _ABSENT and isinstance(owner, type):
            delattr(owner, name)
        elif before is _ABSENT:
            vars(owner).pop(name, None)
        else:
            setattr(owner, name, before)


class Wrapper(functools.partial[Any]):
    """Shows that an attribute is ours, and none of the script's state."""


class Hooks(contextlib.ExitStack):
    """Changes to a framework's objects that last as long as one training loop."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(replaced(owner, name, value))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the original function, and then its arguments."""
        original = getattr(owner, name)
        # Transformers looks at the signatures of some, which `inspect` finds through __wrapped__.
        self.replace(owner, name, functools.update_wrapper(Wrapper(wrapper, original), original))

    def before(self, owner: Any, name: str, first: Callable[[], object]) -> None:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            first()
            return original(*args, **kwargs)

        self.wrap(owner, name, wrapper)

    def within(self, owner: Any, name: str, context: Callable[[], Any]) -> None:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with context():
                return original(*args, **kwargs)

        self.wrap(owner, name, wrapper)

    def after(self, owner: Any, name: str, then: Callable[[], object]) -> None:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            then()
            return result

        self.wrap(owner, name, wrapper)


def nothing(*_: Any, **__: Any) -> None:
    pass
