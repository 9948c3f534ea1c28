"""All that one rank keeps of a loop beside the framework's own checkpoint, and puts back."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ..fingerprint import Fingerprint
from . import attributes, generators, norms, objects, optimizers, plain, tensors, weights
from .tensors import torch
from .weights import MODEL

_BUDGET = 100_000  # for one attribute; see plain.Encoder

Stored = dict[str, Any]


@dataclass(frozen=True)
class Parts:
    """Where a framework keeps things. Each is asked anew, since a loop may replace its parts."""

    roots: Callable[[], dict[str, Any]]  # the model, under MODEL, then the trainer, its callbacks and so on
    optimizers: Callable[[], list[Any]]
    frameworks_own: Callable[
        [], list[Any]
    ]  # objects that the framework saves by itself, or that hold no state
    sharded: bool
    ignored: Collection[str] = ()  # names of attributes


class TrainingState:
    """Make it once the script's start-up has run, and before anything is restored."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self.sharded = parts, parts.sharded
        found = self._find()
        self._attributes = attributes.Attributes(found.holders, _BUDGET, ignored=parts.ignored)
        self._first = weights.probes(weights.named(found.modules))
        self._restored: set[str] = set()
        self.finite = True  # at the last capture

    def probes(self) -> weights.Probes:
        return weights.probes(weights.named({MODEL: self._parts.roots()[MODEL]}))

    def checkpoint_bytes(self) -> int:
        """A guess at what this rank would write: the weights that train, and two values more for each."""
        named = weights.named(self._find().modules)
        return 12 * sum(tensors.local(named[name]).numel() for name in self._trained(named))

    def moment(self) -> Stored:
        """The generators and the plain data. It is small, so it can be taken for a later save."""
        found = self._find()
        return {
            "generators": plain.encode(generators.of_process()),
            "attributes": self._attributes.changes(found.holders),
            "in_eval_mode": [
                path for path, each in found.holders.items() if getattr(each, "training", None) is False
            ],
            "lost": sorted(self._attributes.lost),
        }

    def capture(
        self,
        step: int,
        moment: Stored,
        lacking: Callable[[set[str]], set[str]],
        rank: int,
        accumulating: bool,
    ) -> Stored:
        """`lacking` gets the model's tensors that have changed, and gives those that we must keep."""
        found = self._find()
        named = weights.named(found.modules)
        changed = weights.changed(weights.probes(named), self._first) | self._trained(named)
        changed |= self._restored & named.keys()
        buffers = {name for name in changed if not weights.is_parameter(named[name])}
        # All ranks hold the same parameters unless they are sharded, but each can have its own buffers.
        kept = set(buffers)
        if rank == 0 or self.sharded:
            of_model = {name for name in changed - buffers if name.startswith(f"{MODEL}.")}
            kept |= (changed - of_model) | lacking(of_model)
        fingerprint = self._fingerprint(step, named, changed)
        self.finite = fingerprint.finite
        parameters = {name: each for name, each in named.items() if weights.is_parameter(each)}
        gradients = {name: each.grad for name, each in parameters.items() if accumulating}
        return {
            "moment": moment,
            "tensors": weights.stored(named, kept),
            "buffers": sorted(buffers),
            "changed": sorted(changed),
            "gradients": {name: tensors.local(each) for name, each in gradients.items() if each is not None},
            "requires_grad": {name: each.requires_grad for name, each in parameters.items()},
            "groups": optimizers.groups(self._optimizers(), {id(each): name for name, each in named.items()}),
            "stateful": _state_dicts(found.stateful),
            "fingerprint": fingerprint.stored(),
            "sharded": self.sharded,
        }

    def regroup(self, stored: Stored) -> None:
        """Comes before the framework loads the optimizer."""
        optimizers.regroup(self._optimizers(), stored["groups"], weights.named(self._find().modules))

    def restore(self, stored: Stored, values: dict[str, Any], same_rank: bool) -> list[str]:
        """Follows the framework's loading. `values` are the tensors for this rank. Returns what is missed."""
        found = self._find()
        missed = weights.restore(values, found.modules, may_resize=not self.sharded)
        self._restored = set(stored["changed"])
        for name, tensor in weights.named(found.modules).items():
            if name in stored["requires_grad"] and not self.sharded:
                tensor.requires_grad_(stored["requires_grad"][name])
            if same_rank and name in stored["gradients"]:
                tensor.grad = stored["gradients"][name].to(tensor.device, copy=True)
        optimizers.restore_settings(self._optimizers(), stored["groups"])
        for path, state in stored["stateful"].items():
            try:
                found.stateful[path].load_state_dict(plain.decode(state))
            except (KeyError, plain.NotPlain):
                missed.append(path)
        return [*missed, *self.restore_moment(stored["moment"], same_rank), *stored["moment"]["lost"]]

    def restore_moment(self, moment: Stored, same_rank: bool) -> list[str]:
        holders, in_eval_mode = self._find().holders, set(moment["in_eval_mode"])
        for path, each in holders.items():
            if isinstance(each, torch().nn.Module):
                each.training = path not in in_eval_mode
        if same_rank:  # A rank that the run did not have must not draw the same numbers as another.
            generators.restore(plain.decode(moment["generators"]))
        return self._attributes.restore(moment["attributes"], holders)

    def fingerprint(
        self, step: int, changed: Collection[str] | None = None, whole: bool = False
    ) -> Fingerprint:
        named = weights.named(self._find().modules)
        return self._fingerprint(step, named, self._trained(named) if changed is None else changed, whole)

    def _fingerprint(
        self, step: int, named: dict[str, Any], changed: Collection[str], whole: bool = False
    ) -> Fingerprint:
        parameters = {name: each for name, each in named.items() if weights.is_parameter(each)}
        # Reading all of a large optimizer would add a tenth to a save. Only shards must add up.
        sampled = not (self.sharded or whole)
        return Fingerprint(
            step,
            learning_rates(self._optimizers()),
            norms.measure({name: each for name, each in parameters.items() if name in changed}),
            norms.measure(optimizer_state(self._optimizers(), named), sampled),
            norms.measure({name: each for name, each in parameters.items() if name not in changed}, True),
        )

    def _trained(self, named: dict[str, Any]) -> set[str]:
        stepped = {id(each) for optimizer in self._optimizers() for each in optimizer.state}
        return {
            name
            for name, each in named.items()
            if id(each) in stepped or (each.requires_grad and name.startswith(f"{MODEL}."))
        }

    def _optimizers(self) -> list[Any]:
        return [optimizers.innermost(each) for each in self._parts.optimizers() if each is not None]

    def _find(self) -> objects.Objects:
        parts = self._parts
        return objects.find(
            parts.roots(), [*parts.frameworks_own(), *parts.optimizers(), *self._optimizers()]
        )


def learning_rates(found: list[Any]) -> list[float]:
    return [float(group.get("lr") or 0.0) for each in found for group in each.param_groups]


def optimizer_state(found: list[Any], named: dict[str, Any]) -> dict[str, Any]:
    names, state = {id(each): name for name, each in named.items()}, {}
    for number, optimizer in enumerate(found):
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        for index, parameter in enumerate(parameters):
            name = f"{number}:{names.get(id(parameter), index)}"
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, torch().Tensor) and value.dim():
                    state[f"{name}.{key}"] = value
    return state


def _state_dicts(stateful: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for path, each in stateful.items():
        with contextlib.suppress(Exception):  # An undisturbed run never calls it, so it may not work.
            found[path] = plain.Encoder(10 * _BUDGET).encode(each.state_dict())
    return found
