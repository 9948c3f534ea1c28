"""Writes the checkpoints of a resumable loop, and keeps the last two."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from .... import log
from ....protocol.rank_link import TIMED, SaveRequest
from ...checkpoints.fingerprint import Fingerprint
from ...checkpoints.saving import NotSaved
from ...checkpoints.state import weights
from ...checkpoints.state.training import Stored
from ...checkpoints.store import Save, Store, sync
from ...errors import describe, is_of_distributed_checkpoint
from ...wrapping import replaced
from ..saves import Saves
from ..trainer_loop import TrainerLoop
from . import files
from .keywords import Keywords, parameters
from .position import Position
from .updates import Updates

_KEPT = 2


class LastTwo(Store):
    def prune(self, newest: Save, reasons: Collection[str] = ()) -> None:
        """Deletes this training's older checkpoints, whatever each was saved for."""
        with self._lock:
            if newest.folder in self.own and (older := list(self._unscheduled)[:-_KEPT]):
                sync(newest.folder)
                for folder in older:
                    self._delete(folder)


class ResumableSaves(Saves):
    def __init__(self, loop: TrainerLoop, keywords: Keywords, updates: Updates, position: Position) -> None:
        super().__init__(loop)
        self.left_out: set[str] = set()  # what bears on training, and was not given to us
        self._keywords, self._updates, self._position = keywords, updates, position

    def can_save(self) -> bool:
        """We keep the gradients that an optimizer is still accumulating, but not if they are sharded."""
        return self.at_last_step() or not (self.state.sharded and self.is_accumulating())

    def is_accumulating(self) -> bool:
        waiting = (each for each in self.state.optimizers() if each not in self._updates.stepped)
        return any(each.grad is not None for optimizer in waiting for each in parameters(optimizer))

    def at_last_step(self) -> bool:
        return self._position.is_at_end

    def plan(self, reason: str) -> Save:
        return Save(self.loop.private / f"step-{self.loop.step()}", self.loop.step(), reason)

    def write(self, save: Save) -> None:
        """The script did not write this code, so no error in it may reach the script."""
        try:
            with replaced(self._updates, "is_paused", True):
                files.write(save.path, self._keywords, is_writer=self.store is not None)
        except BaseException as error:
            if not (isinstance(error, Exception) or is_of_distributed_checkpoint(error)):
                raise
            log.ignored()
            raise NotSaved(describe(error)) from error

    def capture(self, save: Save) -> Stored:
        state, position, snapshot = self.state, self._position.capture(), self.state.snapshot()
        stored = state.capture(save.step, snapshot, snapshot.glance, self._lacking, self.client.rank)
        # The script clears an optimizer's gradients before it uses them again, so those are not kept.
        cleared = {id(each) for optimizer in self._updates.stepped for each in parameters(optimizer)}
        named = state.weights()
        stored["gradients"] = {
            n: x for n, x in stored["gradients"].items() if id(named[n].owner) not in cleared
        }
        if state.sharded:  # The shards hold all parameters, also those that no optimizer trains.
            stored["tensors"] = {n: x for n, x in stored["tensors"].items() if n in stored["buffers"]}
            stored["shards"] = [name for name in stored["shards"] if name in stored["tensors"]]
        stored["moment"]["lost"] += sorted(self.left_out)
        return stored | {"position": position, "large": self._keywords.large(position["objects"])}

    def prune(self, save: Save, whole: bool) -> None:
        if self.store and whole and not self.loop.trace:
            self.store.prune(save, ())

    def saved_by_script(self, folder: Path) -> dict[str, Any]:
        return {name: self._keywords.state_of(name) for name in self._keywords.others}

    def at_end(self) -> None:
        """What follows the loop may outlast a drain, so the finished training is saved unasked."""
        self.last = None
        self.safe_point()
        if self.loop.active and self.last is None:
            with self.loop.guard():
                # As for the timer's requests, nobody waits for the answer.
                self._answer([SaveRequest(f"{TIMED}{self.loop.name}/end", stop=True)])

    def _lacking(self, changed: set[str], _: Fingerprint) -> set[str]:
        if self.state.sharded:
            return set()
        named, modules = self.state.weights(), self._keywords.modules.values()
        saved = {address for each in modules for address in weights.addresses(each.state_dict(), each)}
        return {name for name in changed if named[name].values.data_ptr() not in saved}
