"""Finds the objects whose attributes are part of a loop's state."""

import functools
import itertools
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...wrapping import Wrapper
from .libraries import by_class, declared
from .tensors import torch

_DEEPEST = 3
_MOST_MEMBERS = 64  # A longer list is data, and is not searched for objects.


@dataclass
class Objects:
    """Each by its path from a root, such as `trainer.ref_model.lm_head`, which is the same at each start."""

    holders: dict[str, Any] = field(default_factory=dict)  # their attributes are kept
    modules: dict[str, Any] = field(default_factory=dict)  # the outermost ones; their tensors are kept
    stateful: dict[str, Any] = field(default_factory=dict)  # their `state_dict` is kept


def find(roots: dict[str, Any], ignored: Collection[Any] = ()) -> Objects:
    """The roots, their modules, and the helper objects that any of these refers to."""
    found, seen = Objects(), {id(each) for each in ignored}
    queue = [(path, root, 0) for path, root in roots.items() if root is not None]
    for path, value, depth in queue:
        if id(value) in seen:
            continue
        members = [(path, value)]
        if isinstance(value, torch().nn.Module):
            members = [each for each in value.named_modules(prefix=path) if id(each[1]) not in seen]
            found.modules[path] = value
        elif depth and is_stateful(value) and not is_scripts_own(type(value)):
            found.stateful[path] = value
            seen.add(id(value))
            continue
        for name, holder in members:
            seen.add(id(holder))
            found.holders[name] = holder
            if depth < _DEEPEST:
                queue += [(f"{name}.{key}", child, depth + 1) for key, child in _children(holder)]
    return found


def add_root(roots: dict[str, Any], callback: Any) -> None:
    """Adds it under its class's name, with a number if that is taken. State files hold these names."""
    names = (f"{type(callback).__name__}{number or ''}" for number in itertools.count())
    roots[next(name for name in names if name not in roots)] = callback


def attributes(holder: Any) -> dict[str, Any]:
    kind, found = type(holder), getattr(holder, "__dict__", {})
    return {
        name: value for name, value in found.items() if is_state(kind, name) and type(value) is not Wrapper
    }


@by_class
def is_state(kind: type, name: str) -> bool:
    known, is_module = declared(kind), issubclass(kind, torch().nn.Module)
    if name in known.state or known.only:
        return name in known.state
    # What a library's module keeps privately is its own machinery, as FSDP's is.
    is_private = is_module and name.startswith("_") and not is_scripts_own(kind)
    return not (name in known.never or is_private or (is_module and name in _module_internals()))


def is_librarys_module(holder: Any) -> bool:
    return isinstance(holder, torch().nn.Module) and not is_scripts_own(type(holder))


@by_class
def is_scripts_own(kind: type) -> bool:
    """Whether the user wrote the class, or one that it derives from."""
    return kind is types.SimpleNamespace or any(is_scripts_module(each.__module__) for each in kind.__mro__)


def is_scripts_module(name: str | None) -> bool:
    """Whether the Python module is the user's, and neither Python's nor an installed package's."""
    if not name or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" or bool(file and "-packages/" not in file and "hyperpod_graceful" not in name)


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _children(holder: Any) -> Iterator[tuple[str, Any]]:
    for name, value in sorted(attributes(holder).items()):
        members: Any = [(None, value)]
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_MEMBERS:
            members = value.items() if type(value) is dict else enumerate(value)
        for key, member in members:
            # Accelerate's loaders show only through __class__ what they are.
            if _is_followed(member.__class__) and isinstance(key, str | int | None):
                yield name if key is None else f"{name}[{key}]", member


@functools.cache
def _is_followed(kind: Any) -> bool:
    data = torch().utils.data
    if issubclass(kind, type | data.Dataset | data.DataLoader | data.Sampler | torch().Tensor):
        return False
    is_declared = declared(kind).only and declared(kind).state
    return bool(
        issubclass(kind, torch().nn.Module) or is_stateful(kind) or is_scripts_own(kind) or is_declared
    )


@functools.cache
def _module_internals() -> frozenset[str]:
    return frozenset(vars(torch().nn.Module()))
