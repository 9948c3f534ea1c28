"""One survivor's part of the checkpoint. It is an ordinary save, by a world of one copy of the model."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..checkpoints import next_step, save_lock
from ..checkpoints.state import files, generators, plain
from ..checkpoints.state.tensors import torch
from ..checkpoints.state.training import Stored
from ..checkpoints.store import Save, Store
from ..checkpoints.trial import Restored
from . import attributes, buffers, notes, readers, replicas
from .follower import Follower, OfRank
from .notes import Note, Point
from .packing import unpack, unpack_all
from .recorder import SCRIPT, Mark, Recorder

if TYPE_CHECKING:
    from ..frameworks.saves import Saves


@dataclass(frozen=True)
class Order:
    """To each survivor that saves a shard."""

    point: Point
    team_size: int
    store: tuple[int, int] | None  # the rank and the port of torch's store, at which a team of several meets
    notes: dict[int, Note]  # of the ranks with that shard
    of_rank_zero: Note
    worked_out: list[int]
    seconds: float


def write(
    saves: "Saves", follower: Follower, recorder: Recorder, layout: replicas.Layout, order: Order
) -> Save:
    """The training thread is parked for good, so nothing that is changed here is changed back."""
    loop, state, distributed = saves.loop, saves.state, torch().distributed
    mark = next(each for each in recorder.marks if each.point == order.point)
    large = recorder.large_attributes(state.snapshot().runtime)
    _go_back(saves, mark, order.of_rank_zero)
    saves.store = store = _stand_in(saves, order.of_rank_zero) if layout.shard == 0 else None
    loop.client.rank = layout.shard
    follower.prepare(layout.shard, mark.place, [unpack_all(each, notes.OWN) for each in order.notes.values()])
    agreed = [dataclasses.replace(saves.plan("failure"), pending=mark.place.pending, state=files.VERSION)]
    try:
        agreed = [store.begin(agreed[0])] if store else agreed
        distributed.broadcast_object_list(agreed)
        saves.write(save := agreed[0])
        common = saves.capture(save)
        evidence = {"worked_out": order.worked_out, "schedulers": next_step.schedulers(state)}
        for rank, note in order.notes.items():
            stored = _of_rank(rank, note, common, follower, large)
            stored["survivors"] = {**evidence, "loss": note.get((notes.FIRST_LOSS, None, None))}
            files.write(save.folder, rank, stored)
            generators.restore(unpack_all(note, notes.GENERATOR))
            follower.write_for(rank, save)
        finite: list[Any] = [None] * order.team_size
        distributed.all_gather_object(finite, state.finite)  # Now every shard has been written.
        if store:
            store.finite = all(finite)
            store.commit(save)
    except BaseException:
        if store:
            store.abandon(agreed[0])
        raise
    finally:
        if store:
            store.save_lock.release()
    return save


def _go_back(saves: "Saves", mark: Mark, of_rank_zero: Note) -> None:
    """In an ordinary checkpoint the framework's own files hold rank 0's buffers and callbacks."""
    state = saves.state
    mark.rewind()
    runtime = _runtime(of_rank_zero, {})
    del runtime["late"]  # Otherwise what the script has loaded at its start would be left as it is.
    state.restore_runtime(runtime, Restored.ALL, same_rank=True)
    present = state.weights()
    for name, values in buffers.in_note(of_rank_zero).items():
        if name in present:  # It is not copied into, since a collective may yet write to the old memory.
            present[name].owner.data = values.to(present[name].values.device)


def _stand_in(saves: "Saves", of_rank_zero: Note) -> Store:
    loop = saves.loop
    template, recipe = unpack(of_rank_zero[notes.STORE, None, None])
    store = loop.open_store(loop.identity, loop.output)
    serial = max(
        [template.serial, *(each.marker.serial for each in store.search.in_folder(loop.output, True))]
    )
    store.template = dataclasses.replace(template, serial=serial, host=save_lock.this_host())
    store.recipe = recipe
    return store


def _runtime(note: Note, large: dict[str, dict[str, Any]]) -> Stored:
    changes, rebound = attributes.in_note(note, SCRIPT)
    for path, found in large.items():
        changes.setdefault(path, {}).update(found)
    runtime = unpack(note[notes.BASE, None, None])["runtime"]
    rebound += [key for key in runtime["rebound"] if key[1] in large.get(key[0], ())]
    states = plain.encode(unpack_all(note, notes.GENERATOR))
    return {**runtime, "attributes": changes, "rebound": rebound, "generators": states, "late": []}


def _of_rank(
    rank: int, note: Note, common: Stored, follower: Follower, large: dict[str, dict[str, Any]]
) -> Stored:
    base = unpack(note[notes.BASE, None, None])
    own, objects = unpack_all(note, notes.OWN), unpack_all(note, notes.OBJECT)
    positions = [readers.in_note(note, number, each) for number, each in enumerate(base["readers"])]
    # As in any checkpoint, only rank 0 keeps the tensors that all ranks hold alike.
    kept = {*common["buffers"], *common["shards"]} if rank else common["tensors"].keys()
    return {
        **common,
        "moment": _runtime(note, large),
        "tensors": {name: each for name, each in common["tensors"].items() if name in kept}
        | buffers.in_note(note),
        "gradients": {},  # Those are of the broken step.
        **follower.assemble(common, OfRank(base["of_rank"], own, objects, positions)),
        "trackers": base["trackers"],
    }
