"""What a script installs in its process as it trains, and no checkpoint holds: hooks and other layers."""

import hashlib
from collections.abc import Iterator
from typing import Any

from . import objects

_HOOKS = (
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    *("_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)


def of(modules: dict[str, Any], optimizers: list[Any]) -> list[str]:
    """A phrase for each of the script's hooks, and one for the classes of all layers."""
    layers = [each for root, module in modules.items() for each in module.named_modules(prefix=root)]
    tensors = [each for root, module in modules.items() for each in module.named_parameters(root)]
    owners = [*layers, *tensors, *((f"optimizer {at}", each) for at, each in enumerate(optimizers))]
    classes = repr([(path, type(layer).__name__) for path, layer in layers if path.startswith("model")])
    found = [f"hook {at + 1} on {path}" for path, owner in owners for at, _ in enumerate(_hooks(owner))]
    return [*found, f"the set of layers {hashlib.sha256(classes.encode()).hexdigest()[:8]}"]


def _hooks(owner: Any) -> Iterator[Any]:
    hooks = [each for name in _HOOKS for each in (getattr(owner, name, None) or {}).values()]
    for hook in (*hooks, vars(owner).get("forward")):
        if hook and objects.is_scripts_module(getattr(getattr(hook, "func", hook), "__module__", None)):
            yield hook
