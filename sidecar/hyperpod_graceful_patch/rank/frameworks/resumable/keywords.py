"""The objects that a script gives to `resumable()`, sorted by how each is saved."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ...checkpoints.state import objects, optimizers, plain, tensors
from ...checkpoints.state.tensors import torch
from ...checkpoints.state.training import Stored
from ...errors import Unsupported, describe

_SMALL = 2000  # as a budget of plain.Encoder, which makes it about a million values
_PLAIN = "numbers, text, tensors, arrays and generators, in lists, tuples, sets and dicts"


class Keywords:
    """All ranks hold the modules and the optimizers alike, or in shards. The others are each rank's own."""

    def __init__(self, given: dict[str, Any]) -> None:
        """Raises TypeError, naming the keyword, for an object that cannot be saved."""
        importlib.import_module("torch")
        self.modules: dict[str, Any] = {}
        self.optimizers: dict[str, Any] = {}
        self.others: dict[str, Any] = {}
        for name, each in given.items():
            if isinstance(each, torch().nn.Module):
                self.modules[name] = _unwrapped(each)
            elif isinstance(each, torch().optim.Optimizer):
                self.optimizers[name] = each
            elif each is not None:  # Scripts pass `scaler=None` when they train without one.
                self.others[name] = each
        # All ranks agree on this, whereas under FSDP 1 an optimizer's state may be empty on some of them.
        self.have_stepped: set[Any] = set()
        self.model = _joined(self.modules)
        self.wrapped = _joined({name: given[name] for name in self.modules})
        self.sharded = _is_sharded(self.model)
        self._first = {name: dict(each) for name, each in self.others.items() if _is_dict(each)}
        try:
            self._verify()
        except Unsupported as error:
            raise TypeError(f"resumable() {error}") from error.__cause__

    @property
    def schedulers(self) -> list[Any]:
        return [each for each in self.others.values() if hasattr(each, "optimizer")]

    def of_module(self, name: str) -> Any:
        """Its state_dict, with any extra state in a form that loads with `weights_only`."""
        with _naming(name):
            state = self.modules[name].state_dict()
            extra = {key: each for key, each in state.items() if not isinstance(each, torch().Tensor)}
            state.update({key: plain.encode(each) for key, each in extra.items()})
            return state

    def of_optimizer(self, name: str) -> Any:
        with _naming(name):
            return plain.encode(self.optimizers[name].state_dict())

    def state_of(self, name: str) -> Any:
        each = self.others[name]
        return each if _is_dict(each) else each.state_dict()

    def small(self) -> Stored:
        """Copies of those of the others that are cheap to copy."""
        found = {name: self._capture(name, plain.Encoder(_SMALL, by_size=True)) for name in self.others}
        return {name: each for name, each in found.items() if each["state"] is not None}

    def large(self, small: Stored) -> Stored:
        """The rest of the others. Their large tensors are not copied."""
        found = {name: self._capture(name, plain.Encoder()) for name in self.others.keys() - small.keys()}
        for name in (name for name, each in found.items() if each["state"] is None):
            with _naming(name):
                _verify_plain(self.state_of(name))
        return found

    def restore(self, stored: Stored) -> None:
        """An object that has that state already is not loaded again, since loading may have side effects."""
        for name, saved in stored.items():
            each = self.others[name]
            if _is_dict(each):
                # The script replaces these values. The present one may be a view of its data, so we do too.
                for key in plain.decode(saved["rebound"]):
                    if key in each and (type(each[key]) is dict or not isinstance(each[key], Mapping)):
                        del each[key]
                plain.decode(saved["state"], each)
            elif _signature(state := plain.decode(saved["state"], None)) != _signature(each.state_dict()):
                each.load_state_dict(state)

    def _capture(self, name: str, encoder: plain.Encoder) -> Stored:
        with _naming(name):
            state, first = self.state_of(name), self._first.get(name)
            rebound = [] if first is None else [key for key in state if first.get(key) is not state[key]]
            return {"state": encoder.encode_or(state, None), "rebound": plain.encode(rebound)}

    def _verify(self) -> None:
        for name, each in self.others.items():
            with _naming(name):
                if not (_is_dict(each) or objects.is_stateful(each)):
                    raise Unsupported(
                        f"it is of the type {type(each).__name__}, and must be a dict, "
                        "or have state_dict and load_state_dict"
                    )
                _verify_plain(self.state_of(name), must_make=not _is_dict(each))
        for name, each in self.modules.items():
            with _naming(name):
                if type(each).__module__.startswith("deepspeed"):
                    raise Unsupported("DeepSpeed's state_dict leaves out its optimizer. Use should_save()")
            if not self.sharded:  # The state_dict of shards takes a collective.
                self.of_module(name)
        held = {id(each) for each in self.model.parameters()}
        held |= {id(each) for _, each in tensors.leaves(self._first)}
        for name, each in self.optimizers.items():
            with _naming(name):
                if not {*map(id, parameters(each))} <= held:
                    raise Unsupported("it updates parameters that are in none of the modules given")
            if not self.sharded:
                self.of_optimizer(name)


def parameters(optimizer: Any) -> list[Any]:
    return [each for group in optimizers.innermost(optimizer).param_groups for each in group["params"]]


def has_fsdp_1(model: Any) -> bool:
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return any(isinstance(each, wrapper) for each in model.modules())


def _is_sharded(model: Any) -> bool:
    return has_fsdp_1(model) or any(
        hasattr(each, "_get_fsdp_state") or any(hasattr(x, "_local_tensor") for x in each.parameters(False))
        for each in model.modules()
    )


def _unwrapped(module: Any) -> Any:
    """The weights keep their names when a later start compiles the model, or has a single rank."""
    while True:
        if isinstance(module, torch().nn.parallel.DistributedDataParallel | torch().nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def _joined(modules: dict[str, Any]) -> Any:
    if len(modules) == 1:
        return next(iter(modules.values()))
    holder = torch().nn.Module()
    holder._modules.update(modules)
    return holder


def _is_dict(value: Any) -> bool:
    return isinstance(value, dict) and not objects.is_stateful(value)


def _signature(state: Any) -> Any:
    return plain.Signer().encode_or(state, None)


def _verify_plain(state: Any, must_make: bool = False) -> None:
    """With `must_make`, a resume has no present value to refill, so it must be able to make each one."""
    for key, each in state.items() if isinstance(state, dict) else [("its state", state)]:
        try:
            encoded = plain.encode([key, each])
            if must_make:
                _require_builtin_mappings(encoded)
        except (plain.NotPlain, RecursionError):
            raise Unsupported(f"{key!r} is or holds something other than {_PLAIN}") from None


def _require_builtin_mappings(encoded: Any) -> None:
    if plain.is_kind(encoded, "mapping"):
        raise plain.NotPlain
    for each in encoded if isinstance(encoded, list | tuple) else ():
        _require_builtin_mappings(each)


@contextlib.contextmanager
def _naming(keyword: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        why = f"its state holds something other than {_PLAIN}" if type(error) is plain.NotPlain else None
        raise Unsupported(f"cannot save `{keyword}`: {why or describe(error)}") from error
