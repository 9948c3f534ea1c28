"""The Trainer's loop, as the survivors of a lost rank need it."""

import sys
from typing import Any

from ...checkpoints.state.reader import Reader
from ...checkpoints.state.training import Stored
from ...checkpoints.store import Save
from ...rescue.follower import Follower, OfRank, Place
from . import tensorboard
from .position import DataPosition, RunningLoss
from .saves import TransformersSaves


class TransformersFollower(Follower):
    def __init__(self, position: DataPosition, loss: RunningLoss, saves: TransformersSaves) -> None:
        self._trainer, self._position, self._loss, self._saves = position.trainer, position, loss, saves
        self._logged: dict[str, Any] = {}

    def place(self, logged: dict[str, Any]) -> Place:
        """Before the Trainer logs, evaluates and saves. `logged` is what it would log beside the loss."""
        control, position = self._trainer.control, self._position
        due = {"log": control.should_log, "evaluate": control.should_evaluate, "save": control.should_save}
        self._logged.update(logged, last=self._trainer._globalstep_last_logged)
        ends_epoch = position.epoch_has_ended or position.is_read() or control.should_epoch_stop
        return Place(tuple(name for name in due if due[name]), precedes_hooks=ends_epoch or due["evaluate"])

    def counters(self) -> list[dict[Any, Any] | list[Any]]:
        state = self._trainer.state
        return [vars(state), state.log_history, vars(self._trainer.control), self._logged]

    def readers(self) -> list[tuple[Reader, int]]:
        position = self._position
        return [(position.reader, position.ahead())] if position.reader else []

    def own(self) -> dict[str, Any]:
        tensor = getattr(self._trainer, "_tr_loss", None)  # Before version 5 we see it only as a step ends.
        loss = self._loss.total() if tensor is None else float(tensor) + self._loss.saved
        return {"place": self._position.counts(), "loss": loss, "flos": self._trainer.current_flos}

    def wrapped_model(self) -> Any:
        return self._trainer.model_wrapped

    def of_rank(self) -> Stored:
        position = self._position
        found = {"epoch_start": position.epoch_start, "tensorboard": tensorboard.folder(self._trainer)}
        return found | {"evaluation": position.of_evaluation()}

    def prepare(self, rank: int, place: Place, own: list[dict[str, Any]]) -> None:
        trainer, states = self._trainer, sys.modules["accelerate.state"]
        for each in (states.PartialState, states.AcceleratorState):
            each._shared_state.update(process_index=rank, local_process_index=rank)
        trainer._globalstep_last_logged = self._logged["last"]
        trainer.current_flos = float(sum(each["flos"] for each in own))  # The save adds up the savers'.
        self._saves.evaluation, self._saves.pending = None, place.pending

    def assemble(self, stored: Stored, rank: OfRank) -> Stored:
        place = {
            **stored["trainer"]["place"],
            **rank.own["place"],
            "evaluation": rank.seldom.pop("evaluation"),
        }
        place |= {"reader": rank.readers[0]} if rank.readers else {}
        logged = {name: each if each is None else float(each) for name, each in self._logged.items()}
        found = {"place": place, "loss": rank.own["loss"], "logged": logged}
        return {"trainer": {**stored["trainer"], **rank.seldom, **found}}

    def write_for(self, rank: int, save: Save) -> None:
        sys.modules["accelerate.state"].PartialState._shared_state["process_index"] = rank
        self._trainer._save_rng_state(str(save.path))
