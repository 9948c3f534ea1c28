"""Saves with Lightning's own code, and marks the checkpoints that the script saves."""

import functools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...checkpoints import write_errors
from ...checkpoints.fingerprint import Fingerprint, Measure
from ...checkpoints.identity import digest
from ...checkpoints.state import norms, weights
from ...checkpoints.state.attributes import Glance
from ...checkpoints.state.training import Snapshot, Stored
from ...checkpoints.store import Save
from ...wrapping import Hooks, nothing
from ..saves import Saves
from ..trainer_loop import TrainerLoop
from . import progress, setup
from .position import AFTER_BATCH, AFTER_EPOCH, BEFORE_VALIDATION, DataPosition


@dataclass(frozen=True)
class _Dump:
    """The state when Lightning made its last checkpoint."""

    addresses: set[int] = field(default_factory=set)  # of the tensors in its state_dict
    glance: Glance = field(default_factory=dict)
    weights: dict[str, Measure] | None = None  # if hooks run before the checkpoint is marked


class LightningSaves(Saves):
    def __init__(self, loop: TrainerLoop, position: DataPosition) -> None:
        super().__init__(loop)
        self._trainer, self._position = position.trainer, position
        self.before_validation: tuple[Snapshot, Stored] | None = None  # A save in a validation stores this.
        # The paths that the script has saved to since the last safe point, and the seconds that each took.
        self._unmarked: dict[str, float] = {}
        self._unmarked_step = 0
        self._dump = _Dump()

    def install(self, hooks: Hooks) -> None:
        self._save_checkpoint = self._trainer.save_checkpoint
        hooks.wrap(self._trainer, "save_checkpoint", self._on_scheduled_save)

    def snapshot(self) -> tuple[Snapshot, Stored]:
        return (snapshot := self.state.snapshot()), self._position.loop_state(snapshot)

    def can_save(self) -> bool:
        # An epoch's last hooks follow its last batch at once, so the save waits for those.
        epoch_ends_next = self._position.at == AFTER_BATCH and self._trainer.fit_loop.epoch_loop.done
        return not (epoch_ends_next or self._would_lose_gradients())

    def at_last_step(self) -> bool:
        trainer, step = self._trainer, self.loop.step()
        epochs = trainer.fit_loop.epoch_progress.current.processed
        epochs += self._position.at != AFTER_EPOCH and trainer.is_last_batch
        stops_early = trainer.should_stop and trainer.fit_loop._can_stop_early
        return bool(0 <= trainer.max_steps <= step or 0 <= trainer.max_epochs <= epochs or stops_early)

    def plan(self, reason: str) -> Save:
        return Save(self.loop.private / f"step-{self.loop.step()}", self.loop.step(), reason, "last.ckpt")

    def write(self, save: Save) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        with Hooks() as hooks:
            # The ranks wait for each other anyway, and at this barrier they would hang if one had raised.
            hooks.wrap(strategy, "barrier", _unless_after_saving)
            if setup.saves_in_background(trainer):
                hooks.replace(strategy, "_checkpoint_io", strategy.checkpoint_io.checkpoint_io)
            if self._position.at == BEFORE_VALIDATION:
                hooks.enter_context(progress.validation_rewound(trainer.fit_loop))
            if self.state.sharded:
                function = (strategy.checkpoint_io, "save_checkpoint")
                hooks.enter_context(write_errors.failing_at_the_end([function], setup.engine(trainer)))
            hooks.wrap(strategy, "save_checkpoint", functools.partial(self._note_dump, False))
            self._save_checkpoint(str(save.path), weights_only=False)

    def capture(self, save: Save) -> Stored:
        state, dump, named = self.state, self._dump, self.state.weights()

        def lacking(changed: set[str], now: Fingerprint) -> set[str]:
            absent = {
                n for n in changed if not state.sharded and named[n].values.data_ptr() not in dump.addresses
            }
            # The script's own checkpoint was written a few hooks ago, and those may have changed weights.
            before = now.weights if dump.weights is None else dump.weights
            return absent | {n for n in changed if repr(before.get(n)) != repr(now.weights.get(n))}

        snapshot, loop_state = self.before_validation or self.snapshot()
        stored = state.capture(save.step, snapshot, dump.glance, lacking, self.client.rank)
        if not self._position.is_accumulating:
            # The next step clears the gradients of the optimizers' parameters, so only the others are kept.
            cleared = {name for groups in stored["groups"] for group in groups for name in group["params"]}
            stored["gradients"] = {n: each for n, each in stored["gradients"].items() if n not in cleared}
        stored["trainer"] = {**loop_state, "moment": None, **self._position.capture()}
        return stored

    def prune(self, save: Save, whole: bool) -> None:
        if self.store and whole and save.reason != "request" and not self.loop.trace:
            self.store.prune(save, ("timer", "drain") if save.reason in ("drain", "end") else ("timer",))

    def saved_by_script(self, folder: Path) -> dict[str, Any]:
        found = self._trainer._checkpoint_connector.dump_checkpoint()
        found["callbacks"].pop("Timer", None)
        return {name: each for name, each in found.items() if name not in ("loops", "optimizer_states")}

    def mark_scripts_saves(self, at: str) -> None:
        """The script saves from a hook. We mark that save at the next point from which a resume can go on."""
        if not self._unmarked:
            return
        self._position.at, paths, self._unmarked, step = at, self._unmarked, {}, self.loop.step()
        if self._unmarked_step == step and not self._would_lose_gradients():
            for path, seconds in paths.items():
                folder = self.loop.private / f"points-to-{digest(f'{path} {step}')}"
                self.scheduled(Save(folder, step, "periodic", path), nothing, seconds)

    def _would_lose_gradients(self) -> bool:
        """We keep the gradients of an unfinished accumulation, but not if they are sharded."""
        return self.state.sharded and self._position.is_accumulating

    def _on_scheduled_save(
        self, write: Callable[..., Any], filepath: Any, weights_only: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        strategy = self._trainer.strategy
        is_unfit = weights_only or "://" in str(filepath) or setup.saves_in_background(self._trainer)
        is_marked = self.loop.active and not is_unfit
        with self.making_room((strategy.checkpoint_io, "save_checkpoint")), Hooks() as hooks:
            if is_marked:
                hooks.wrap(strategy, "save_checkpoint", functools.partial(self._note_dump, True))
            began = time.monotonic()
            write(filepath, weights_only, *args, **kwargs)
        if is_marked:
            self._unmarked[os.path.abspath(filepath)] = time.monotonic() - began
            self._unmarked_step = self.loop.step()

    def _note_dump(
        self, is_marked_later: bool, write: Callable[..., Any], checkpoint: Stored, *args: Any, **kwargs: Any
    ) -> Any:
        state, model = self.state, self._trainer.lightning_module
        with self.loop.guard():
            addresses = set() if state.sharded else weights.addresses(checkpoint.get("state_dict", {}), model)
            self._dump = _Dump(
                addresses, state.glance(), norms.measure(state.trained()) if is_marked_later else None
            )
            if is_marked_later:
                state.begin_measuring(self.loop.step())
        return write(checkpoint, *args, **kwargs)


def _unless_after_saving(barrier: Callable[..., None], name: str | None = None) -> None:
    if name != "Trainer.save_checkpoint":
        barrier(name)
