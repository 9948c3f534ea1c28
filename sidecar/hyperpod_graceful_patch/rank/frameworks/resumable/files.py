"""The modules and the optimizers in a checkpoint: one file, and beside it the shards if there are any."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .... import log
from ...checkpoints.state import files, optimizers, plain
from ...checkpoints.state.training import Stored
from ...errors import Unsupported, describe
from ...process_group import distributed
from .keywords import Keywords, has_fsdp_1, parameters

VERSION = 1
NAME, SHARDS = "objects.pt", "shards"


def write(folder: Path, keywords: Keywords, is_writer: bool) -> None:
    """With shards every rank takes part. Otherwise the writer, which may be any rank, does it alone."""
    if keywords.sharded:
        _write_shards(folder, keywords)
    if not is_writer:
        return
    stored: Stored = {"version": VERSION, "sharded": keywords.sharded}
    if keywords.sharded:
        stored["with_state"] = {name: _with_state(each) for name, each in _stepped(keywords).items()}
    else:
        stored["modules"] = {name: keywords.of_module(name) for name in keywords.modules}
        stored["optimizers"] = {name: keywords.of_optimizer(name) for name in keywords.optimizers}
    folder.mkdir(parents=True, exist_ok=True)
    files.save(folder / NAME, stored)


def read(folder: Path) -> Stored:
    return files.load(folder / NAME, VERSION)


def load_modules(folder: Path, keywords: Keywords) -> None:
    stored = read(folder)
    if stored["sharded"]:
        state = {"model": _torchs("state_dict").get_model_state_dict(keywords.model)}
        _torchs().load(state, checkpoint_id=folder / SHARDS)
        _torchs("state_dict").set_model_state_dict(keywords.model, state["model"])
        return
    for name, module in keywords.modules.items():
        state = stored["modules"][name]
        state.update({key: plain.decode(each) for key, each in state.items()})
        # A module's state_dict may leave weights out. The fingerprint tells of any that matter.
        module.load_state_dict(state, strict=False)


def load_optimizers(folder: Path, keywords: Keywords) -> None:
    stored = read(folder)
    for name, optimizer in keywords.optimizers.items():
        if not stored["sharded"]:
            optimizer.load_state_dict(plain.decode(stored["optimizers"][name]))
        elif name in stored["with_state"]:
            _load_sharded_optimizer(folder, keywords.model, name, optimizer, stored["with_state"][name])
            keywords.have_stepped.add(optimizers.innermost(optimizer))


def _write_shards(folder: Path, keywords: Keywords) -> None:
    forms, model = _torchs("state_dict"), keywords.model
    state = {
        "model": _on_all_ranks(forms.get_model_state_dict, model),
        "optimizers": {
            name: _on_all_ranks(forms.get_optimizer_state_dict, model, each)
            for name, each in _stepped(keywords).items()
        },
    }
    _torchs().save(state, checkpoint_id=folder / SHARDS)


def _on_all_ranks(function: Callable[..., Any], *args: Any) -> Any:
    """If it raises on one rank it raises on all, or the others would wait in the next collective."""
    result, problem = None, ""
    try:
        result = function(*args)
    except Exception as error:
        log.ignored()
        problem = describe(error)
    problems = [""] * distributed().get_world_size()
    distributed().all_gather_object(problems, problem)
    if any(problems):
        raise Unsupported(max(problems, key=len))
    return result


def _load_sharded_optimizer(folder: Path, model: Any, name: str, wrapper: Any, with_state: list[int]) -> None:
    forms, optimizer = _torchs("state_dict"), optimizers.innermost(wrapper)
    optimizer.zero_grad()  # Otherwise torch would not make the state that it loads into.
    state = {"optimizers": {name: forms.get_optimizer_state_dict(model, optimizer)}}
    planner = _torchs().DefaultLoadPlanner(allow_partial_load=True)
    _torchs().load(state, checkpoint_id=folder / SHARDS, planner=planner)
    forms.set_optimizer_state_dict(model, optimizer, state["optimizers"][name])
    # torch has made a state for each parameter, also for one that has never had a gradient. Under FSDP 1
    # each rank has states for other parameters, so there the writer's list says nothing.
    if not has_fsdp_1(model):
        found = parameters(optimizer)
        for index in {*range(len(found))} - {*with_state}:
            optimizer.state.pop(found[index], None)


def _stepped(keywords: Keywords) -> dict[str, Any]:
    """torch would take a step with an optimizer that has no state yet, and that step would count."""
    found = {name: optimizers.innermost(each) for name, each in keywords.optimizers.items()}
    return {name: each for name, each in found.items() if each in keywords.have_stepped}


def _with_state(optimizer: Any) -> list[int]:
    return [index for index, each in enumerate(parameters(optimizer)) if optimizer.state.get(each)]


def _torchs(module: str = "") -> Any:
    return importlib.import_module(f"torch.distributed.checkpoint.{module}".rstrip("."))
