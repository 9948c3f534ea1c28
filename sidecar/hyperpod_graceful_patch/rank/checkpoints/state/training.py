"""All that one rank keeps of a loop beside the framework's own checkpoint, and puts back."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from .... import log
from ..fingerprint import Fingerprint
from ..trial import Restored
from . import attributes, frozen, generators, norms, objects, optimizers, plain, structure, tensors, weights
from .attributes import Changes, Glance
from .script_state import BUDGET, ScriptState
from .tensors import torch
from .weights import MODEL, Weight

Stored = dict[str, Any]
Lacking = Callable[[set[str], Fingerprint], set[str]]


@dataclass(frozen=True)
class Parts:
    """Where a framework keeps things. Each is asked anew, since a loop may replace its parts."""

    roots: Callable[[], dict[str, Any]]  # the model, under MODEL, then the trainer, its callbacks and so on
    optimizers: Callable[[], list[Any]]
    schedulers: Callable[[], list[Any]]
    frameworks_own: Callable[[], list[Any]]  # objects that the framework saves, or that hold no state
    sharded: bool


@dataclass(frozen=True)
class Snapshot:
    """The state that is small enough to copy. It can be taken ahead of a save, as before an evaluation."""

    runtime: Stored  # attributes, generators and the modules' modes; state files call it "moment"
    glance: Glance
    buffers: dict[str, Any]


class TrainingState:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.sharded = parts, parts.sharded
        self.finite = True  # at the last capture
        self._script, self._frozen = ScriptState(), frozen.Frozen()
        self._copies: dict[str, Any] = {}
        self._before_start_up: set[str] = set()
        self._measuring: dict[int, norms.InBackground] = {}  # the optimizers' state, by the step

    # The stages of a start, in their order.

    def before_loading(self, stored: Stored) -> None:
        saved = Fingerprint.load(stored["fingerprint"]).frozen
        self._copies = {} if self.sharded else frozen.copies_of_first_weights(saved, self.weights())

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Around the framework's loading, in which the script restores what it looks after itself."""
        before = self.glance()
        yield
        self._script.loaded |= attributes.set_between(before, self.glance())

    def before_start_up(self) -> None:
        """The model is on its devices, and the script's hooks for the start of training come next."""
        found = self.find()
        named = weights.named(found.modules)
        self._script.before_start_up(found.holders, plain.Shared(named))
        self._frozen.add(_without(named, self._trained(named)))
        self._before_start_up = set(named)

    def after_start_up(self, stored: Stored | None) -> None:
        found, copies, self._copies = self.find(), self._copies, {}
        weights.restore(copies, found.modules)
        named = weights.named(found.modules)
        self._script.after_start_up(found.holders, stored and stored["moment"])
        new = _without(named, self._trained(named) | self._before_start_up)
        self._frozen.add({name: each for name, each in new.items() if each.is_parameter})
        self._frozen.forget(stored["changed"] if stored else ())

    # Saving.

    def begin_measuring(self, step: int) -> None:
        """Comes before the framework writes. Shards are left alone, since a save may move their memory."""
        self._measuring = {} if self.sharded else {step: norms.InBackground(self.optimizer_state())}

    def snapshot(self) -> Snapshot:
        found = self.find()
        named, glance = weights.named(found.modules), attributes.glance(found.holders)
        modes = {path: getattr(each, "training", None) for path, each in found.holders.items()}
        runtime = {
            **self._script.capture(found.holders, plain.Shared(named), glance),
            "generators": plain.encode(generators.of_process()),
            "in_eval_mode": [path for path, training in modes.items() if training is False],
            "structure": structure.of(found.modules, self.optimizers()),
        }
        buffers = {name: each.values.clone() for name, each in named.items() if frozen.is_small_buffer(each)}
        return Snapshot(runtime, glance, buffers)

    def capture(self, step: int, now: Snapshot, at_save: Glance, lacking: Lacking, rank: int) -> Stored:
        """`lacking` gets the model's changed weights, and gives those that the framework has not saved."""
        found = self.find()
        named = weights.named(found.modules)
        trained = self._trained(named)
        self._frozen.forget(trained)
        changed = named.keys() - self._frozen.unchanged(named)
        fingerprint = self.fingerprint(step, changed)
        self.finite = fingerprint.finite

        # All ranks hold the same parameters unless they are sharded, but each can have its own buffers.
        buffers = {name for name in changed if not named[name].is_parameter}
        saved = {name for name in (trained if self.sharded else changed) if name.startswith(f"{MODEL}.")}
        kept = changed - saved | (
            lacking(saved - buffers, fingerprint) if rank == 0 or self.sharded else set()
        )
        kept = buffers | {name for name in kept if rank == 0 or named[name].is_shard}
        parameters = {name: each.owner for name, each in named.items() if each.is_parameter}
        gradients = {name: each.grad for name, each in parameters.items() if not self.sharded}
        return {
            "moment": {**now.runtime, "late": sorted(attributes.set_between(at_save, now.glance))},
            "tensors": {**{name: _alone(named[name].values) for name in kept}, **now.buffers},
            "buffers": sorted(buffers | now.buffers.keys()),
            "shards": sorted(name for name in kept if named[name].is_shard),
            "changed": sorted(changed),
            "trained": sorted(trained),
            "gradients": {name: each for name, each in gradients.items() if each is not None},
            "requires_grad": {name: each.requires_grad for name, each in parameters.items()},
            "groups": optimizers.groups(self.optimizers(), _names(named)),
            "idle_schedulers": optimizers.idle_schedulers(self.parts.schedulers(), self.optimizers()),
            "stateful": _state_dicts(found.stateful),
            "fingerprint": fingerprint.stored(),
            "sharded": self.sharded,
        }

    # Restoring.

    def regroup(self, stored: Stored) -> bool:
        """Comes before the framework loads the optimizers. Returns whether they are of the saved classes."""
        if not self.sharded:
            owners = {name: each.owner for name, each in self.weights().items()}
            optimizers.regroup(self.optimizers(), stored["groups"], owners)
        return self._has_saved_optimizers(stored)

    def restore(self, stored: Stored, values: dict[str, Any], way: Restored, same_rank: bool) -> list[str]:
        """`values` are the tensors for this rank. Returns what is left out."""
        found = self.find()
        missed = weights.restore(values, found.modules)
        for name, each in weights.named(found.modules).items():
            if name in stored["requires_grad"] and not self.sharded:
                each.owner.requires_grad_(stored["requires_grad"][name])
            if same_rank and name in stored["gradients"]:
                each.owner.grad = stored["gradients"][name].to(each.values.device, copy=True)
        if self._has_saved_optimizers(stored):
            optimizers.restore_settings(self.optimizers(), stored["groups"])
        if not (self.sharded or stored["sharded"]):  # Sharding wraps or replaces optimizers by itself.
            idle = stored.get("idle_schedulers", ())
            optimizers.make_idle(self.parts.schedulers(), idle, self.optimizers())
        for path, state in stored["stateful"].items():
            try:
                found.stateful[path].load_state_dict(plain.decode(state))
            except (KeyError, plain.NotPlain):
                log.ignored()
                missed.append(path)
        runtime = stored["moment"]
        return [*missed, *self.restore_runtime(runtime, way, same_rank), *self._script.lost(runtime)]

    def restore_runtime(self, runtime: Stored, way: Restored, same_rank: bool) -> list[str]:
        found, in_eval_mode = self.find(), set(runtime["in_eval_mode"])
        for path, each in found.holders.items():
            if isinstance(each, torch().nn.Module):
                each.training = path not in in_eval_mode
        if same_rank:  # A rank that the run did not have must not draw the same numbers as another.
            generators.restore(plain.decode(runtime["generators"]))
        shared, rebound = plain.Shared(weights.named(found.modules)), set(runtime.get("rebound", ()))
        changes = self.choices(runtime)[way]
        self._script.overwritten |= {(path, name) for path, names in changes.items() for name in names}
        return attributes.apply(changes, found.holders, shared, rebound)

    def choices(self, runtime: Stored) -> dict[Restored, Changes]:
        lacks_hooks = not set(runtime.get("structure", ())) <= set(self.structure())
        return self._script.choices(runtime, self.find().holders, lacks_hooks)

    @property
    def script_has_loaded(self) -> bool:
        return any(path == MODEL or path == "datamodule" for path, _ in self._script.loaded)

    # Looking.

    def fingerprint(self, step: int, changed: Collection[str] | None = None) -> Fingerprint:
        named, found = self.weights(), self.optimizers()
        changed = self._trained(named) if changed is None else changed
        state = optimizers.state(found, _names(named))
        measuring = self._measuring.pop(step, None) or norms.InBackground(state)
        return Fingerprint(
            step,
            optimizers.rates(found),
            norms.measure(
                {n: each.values for n, each in named.items() if each.is_parameter and n in changed}
            ),
            measuring.result(state),
            self._frozen.measures(named),
            self._optimizer_classes(),
        )

    def trained(self) -> dict[str, Any]:
        named = self.weights()
        return {name: named[name].values for name in sorted(self._trained(named))}

    def optimizer_state(self) -> dict[str, Any]:
        return optimizers.state(self.optimizers(), _names(self.weights()))

    def everything(self) -> dict[str, Any]:
        """Every tensor that we know of, for a rehearsal."""
        found = self.find()
        values = {name: each.values for name, each in self.weights().items()}
        encoded = _state_dicts(found.stateful)
        for path, name in self.glance():
            encoded[f"{path}.{name}"] = plain.encode_if_plain(vars(found.holders[path])[name], BUDGET)
        for name, stored in encoded.items():
            values[name] = [x for _, x in tensors.leaves(stored) if isinstance(x, torch().Tensor)]
        return values

    def state_dicts(self) -> dict[str, Any]:
        return _state_dicts(self.find().stateful)

    def checkpoint_bytes(self) -> int:
        """A guess at what this rank would write: the weights that train, and two values more for each."""
        return 12 * sum(each.numel() for each in self.trained().values())

    def glance(self) -> Glance:
        return attributes.glance(self.find().holders)

    def structure(self) -> list[str]:
        return structure.of(self.find().modules, self.optimizers())

    def weights(self) -> dict[str, Weight]:
        return weights.named(self.find().modules)

    def optimizers(self) -> list[Any]:
        return [optimizers.innermost(each) for each in self.parts.optimizers() if each is not None]

    def find(self) -> objects.Objects:
        parts = self.parts
        ignored = [*parts.frameworks_own(), *parts.schedulers(), *parts.optimizers(), *self.optimizers()]
        return objects.find(parts.roots(), ignored)

    def _has_saved_optimizers(self, stored: Stored) -> bool:
        return stored["fingerprint"].get("optimizers") in (None, self._optimizer_classes())

    def _optimizer_classes(self) -> list[str]:
        return [type(each).__name__ for each in self.optimizers()]

    def _trained(self, named: dict[str, Weight]) -> set[str]:
        stepped = {id(each) for optimizer in self.optimizers() for each in optimizer.state}
        return {
            name
            for name, each in named.items()
            if id(each.owner) in stepped or (each.owner.requires_grad and name.startswith(f"{MODEL}."))
        }


def _names(named: dict[str, Weight]) -> dict[int, str]:
    return {id(each.owner): name for name, each in named.items()}


def _without(named: dict[str, Weight], names: Collection[str]) -> dict[str, Weight]:
    return {name: each for name, each in named.items() if name not in names}


def _alone(values: Any) -> Any:
    """torch would write all of the flat buffer that a shard is cut from."""
    return values.clone() if values.untyped_storage().size() > 2 * values.nbytes else values


def _state_dicts(stateful: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for path, each in stateful.items():
        with log.suppress(Exception):  # The script may never call state_dict, so it may be broken.
            found[path] = plain.Encoder(10 * BUDGET).encode(each.state_dict())
    return found
