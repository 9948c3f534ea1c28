"""Random generators: the process's own, and those that objects hold."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .tensors import leaves, torch

_DEVICES = ("cuda", "xpu", "mps", "mtia", "hpu")  # A vendor's own backend is asked for by name, too.


def kind_of(value: Any) -> str | None:
    if isinstance(value, torch().Generator):
        return "torch"
    if type(value) is random.Random:
        return "python"
    if (numpy := sys.modules.get("numpy.random")) and isinstance(value, numpy.RandomState | numpy.Generator):
        return "numpy-legacy" if isinstance(value, numpy.RandomState) else "numpy"
    return None


def get(generator: Any, kind: str) -> Any:
    if kind == "numpy":
        return generator.bit_generator.state
    return generator.getstate() if kind == "python" else generator.get_state()


def put(generator: Any, kind: str, state: Any, device: str = "cpu") -> Any:
    """Returns the generator, which is a new one if the object had not made its own yet."""
    if kind_of(generator) != kind:
        generator = _new(kind, device)
    if kind == "numpy":
        generator.bit_generator.state = state
    else:
        (generator.setstate if kind == "python" else generator.set_state)(state)
    return generator


def of_process() -> dict[str, Any]:
    return {name: read() for name, (read, _) in _accessors().items()}


def readers() -> dict[str, Callable[[], Any]]:
    """For a caller that reads them at each step."""
    return {name: read for name, (read, _) in _accessors().items()}


def digest() -> str:
    values = [each.tolist() if hasattr(each, "tolist") else each for _, each in leaves(of_process())]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def restore(states: dict[str, Any]) -> None:
    for name, (_, write) in _accessors().items():
        if name in states:
            write(states[name])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    before = of_process()
    try:
        yield
    finally:
        restore(before)


def _accessors() -> dict[str, tuple[Callable[[], Any], Callable[[Any], None]]]:
    found: dict[str, Any] = {"python": (random.getstate, random.setstate)}
    found["torch"] = torch().get_rng_state, torch().set_rng_state
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    for name in (*_DEVICES, torch()._C._get_privateuse1_backend_name()):
        device: Any = getattr(torch(), name, None)
        # Reading a generator would start a device that the script does not use. Not every module can tell.
        is_in_use = getattr(device, "is_initialized", None) or getattr(device, "is_available", None)
        if hasattr(device, "get_rng_state") and is_in_use and is_in_use():
            found[name] = device.get_rng_state, device.set_rng_state
    return found


def _new(kind: str, device: str) -> Any:
    if kind == "torch":
        return torch().Generator(device)
    if kind == "python":
        return random.Random()
    numpy = sys.modules["numpy"].random
    return numpy.default_rng() if kind == "numpy" else numpy.RandomState()
