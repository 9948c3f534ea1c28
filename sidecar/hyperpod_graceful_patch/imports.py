"""Calls back when a module has been imported. Every rank loads this, so it imports next to nothing."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


class AfterImport:
    """A finder that leaves the finding to the others. Each callback runs once, with its module."""

    def __init__(self, callbacks: dict[str, Callable[[Any], None]]) -> None:
        self._callbacks = callbacks
        self._finding: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in [name for name in self._callbacks if name in sys.modules]:
            self._callbacks.pop(name)(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._callbacks or name in self._finding:
            return None
        self._finding.add(name)  # Another import hook may ask all finders in turn, as this one does.
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec and spec.loader and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_then_call(module: Any) -> None:
                load(module)
                # One loader can serve many modules.
                if callback := self._callbacks.pop(module.__name__, None):
                    callback(module)

            spec.loader.exec_module = load_then_call  # type: ignore[method-assign]
        return spec
