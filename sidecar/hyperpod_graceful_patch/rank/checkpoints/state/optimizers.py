"""An optimizer's state and its groups of parameters, which a script may change while it trains."""

import copy
from collections.abc import Collection, Iterable
from typing import Any

from . import plain
from .tensors import torch

# The last three say how the update is computed. That follows the hardware, which the next start may change.
_UNSAVED = ("params", "param_names", "fused", "foreach", "capturable")


def innermost(optimizer: Any) -> Any:
    """Accelerate, Lightning and DeepSpeed each wrap torch's optimizer."""
    for _ in range(4):
        inner = getattr(optimizer, "optimizer", None)
        optimizer = optimizer if inner is None else inner
    return optimizer


def rates(optimizers: Iterable[Any]) -> list[float]:
    return [float(group.get("lr") or 0.0) for each in optimizers for group in each.param_groups]


def state(optimizers: Iterable[Any], names: dict[int, str]) -> dict[str, Any]:
    """Their tensors. A parameter with no name is a flat shard or a master copy, and counts as state too."""
    found = {}
    for number, optimizer in enumerate(optimizers):
        # Between its steps, ZeRO-3 leaves the groups empty.
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        for index, parameter in enumerate(parameters or optimizer.state):
            name = f"{number}:{names.get(id(parameter), index)}"
            own = {} if id(parameter) in names else {"master": parameter}
            for key, value in {**own, **optimizer.state.get(parameter, {})}.items():
                if isinstance(value, torch().Tensor) and value.dim():
                    found[f"{name}.{key}"] = value
    return found


def groups(optimizers: Iterable[Any], names: dict[int, str]) -> list[list[dict[str, Any]]]:
    """For each optimizer and group, the names of its parameters, and those settings that are plain."""
    return [
        [
            {"params": [names.get(id(each)) for each in group["params"]], "settings": _settings(group)}
            for group in optimizer.param_groups
        ]
        for optimizer in optimizers
    ]


def regroup(optimizers: Iterable[Any], saved: list[list[dict[str, Any]]], tensors: dict[str, Any]) -> None:
    """torch loads an optimizer's state by position, so the groups must be those that it was saved from."""
    for optimizer, wanted in zip(optimizers, saved, strict=False):
        if not all(name in tensors for group in wanted for name in group["params"]):
            continue
        groups = [[tensors[name] for name in group["params"]] for group in wanted]
        present = [[*map(id, each["params"])] for each in optimizer.param_groups]
        if [[*map(id, each)] for each in groups] != present:
            optimizer.param_groups[:] = [{**optimizer.defaults, "params": each} for each in groups]


def restore_settings(optimizers: Iterable[Any], saved: list[list[dict[str, Any]]]) -> None:
    for optimizer, wanted in zip(optimizers, saved, strict=False):
        for group, stored in zip(optimizer.param_groups, wanted, strict=False):
            group.update(
                {key: plain.decode(value, group.get(key)) for key, value in stored["settings"].items()}
            )


def idle_schedulers(schedulers: Iterable[Any], optimizers: list[Any]) -> list[int]:
    """Those that steer none of the optimizers, as when the script has replaced theirs."""
    return [at for at, each in enumerate(schedulers) if innermost(each) not in optimizers]


def make_idle(schedulers: list[Any], saved: Collection[int], optimizers: list[Any]) -> None:
    """Gives each scheduler that was idle a dummy, or it would steer the new start's only optimizer."""
    for at, each in enumerate(schedulers):
        if at in saved and innermost(each) in optimizers:
            each.optimizer = copy.copy(innermost(each))
            each.optimizer.param_groups = [dict(group) for group in each.optimizer.param_groups]


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    found = {
        key: plain.Encoder(100).encode_or(each, ...) for key, each in group.items() if key not in _UNSAVED
    }
    return {key: each for key, each in found.items() if each is not ...}
