"""Keeps one rank able to go back to the end of its last step, and saves that step when it is told to."""

import dataclasses
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from ... import log, variables
from ...protocol.rank_link import Rescued
from ..checkpoints.next_step import NextStep
from ..checkpoints.state.tensors import torch
from ..errors import describe
from . import calls, neighbours, planning, replicas, writing
from .first_loss import FirstLoss
from .follower import Follower, Place
from .notes import FIRST_LOSS, Changes, InDoubt, Point
from .recorder import Recorder

if TYPE_CHECKING:
    from ..frameworks.saves import Saves


class Keeper:
    """It is for a model with replicas. survivor.py decides when each method may run."""

    def __init__(
        self, saves: "Saves", follower: Follower, layout: replicas.Layout, histories: neighbours.Histories
    ) -> None:
        self._saves, self._follower, self._layout, self._histories = saves, follower, layout, histories
        loop, self._point = saves.loop, Point(0, 0)
        self._device = replicas.device_of(follower.wrapped_model(), layout)
        self.confirmation = replicas.Confirmation(layout, saves.client.world, self._device)
        self._recorder: Recorder | None = Recorder(loop.state, follower, loop.store)
        self._why_none = ""  # why there is no recorder
        self._first_loss = FirstLoss(self.confirmation.count)
        loop.watch(cast(NextStep, self._first_loss), loop.hooks)

    # On the training thread, while all is well.

    def note_before_update(self) -> None:
        self._point = Point(self._point.update + 1, 0)
        if recorder := self._recorder:
            self._note(recorder.before_update)
            if recorder.doubt:
                self._stop_recording(recorder.doubt)

    def forget_marks(self) -> None:
        """The update is about to change the weights."""
        if self._recorder:
            self._recorder.marks.clear()
            self._first_loss.clear()

    def mark(self, place: Place) -> None:
        if recorder := self._recorder:
            self._point = point = Point(self._point.update, self._point.mark + 1 + place.follows_hooks)
            self._note(lambda: recorder.mark(point, self._saves.loop.step(), place))

    def _note(self, write: Callable[[], Changes]) -> None:
        try:
            self._histories.add(self._point, write())
        except Exception as error:  # An error of ours ends only this protection.
            log.ignored()
            self._stop_recording(f"hyperpod-graceful raised {describe(error)}")

    def _stop_recording(self, why: str) -> None:
        self._recorder, self._why_none = None, why
        say_unprotected(self._saves, why)

    # On other threads, once the training thread has stopped.

    def report(self) -> planning.Report:
        """To which marks this rank can go back."""
        marks, more, why = [], {}, self._why_none
        if recorder := self._recorder:
            try:
                self._use_device()
                replicas.settle(self._follower.wrapped_model())
                marks, more = recorder.vouch_for(), recorder.next_batches()
                more[FIRST_LOSS, None, None] = self._first_loss.stored()
            except InDoubt as doubt:
                why = str(doubt)
            except Exception as error:
                log.ignored()
                why = f"reading their state raised {describe(error)}"
        steps = {each.point: each.step for each in marks}
        return planning.Report(self._histories.copy(), steps, why, self._saves.last, more)

    def save(self, order: writing.Order, switchboard: calls.Switchboard) -> Rescued:
        loop, recorder, began = self._saves.loop, self._recorder, time.monotonic()
        assert recorder
        ended_at = next(each.at for each in recorder.marks if each.point == order.point)
        try:
            self._use_device()
            meeting = order.store and (switchboard.host_of(order.store[0]), order.store[1])
            replicas.regroup(self._layout, meeting, order.team_size, order.seconds)
            save = writing.write(self._saves, self._follower, recorder, self._layout, order)
        except BaseException as error:  # torch.distributed.checkpoint raises one that is no Exception.
            log.ignored()
            return Rescued(why=f"their save failed with {describe(error)}")
        saved = loop.record(save.step, str(save.path), save.reason, began, loop.identity.loop)
        spared = max(0.0, saved.seconds_of_work_saved - (began - ended_at))
        return Rescued(dataclasses.replace(saved, seconds_of_work_saved=spared))

    def _use_device(self) -> None:
        if self._device.type != "cpu":
            getattr(torch(), self._device.type).set_device(self._device)


def say_unprotected(saves: "Saves", why: str) -> None:
    left = "the timer is the protection"
    if not os.environ.get(variables.CHECKPOINT_EVERY):
        left = "set checkpoint-every to bound the loss"
    saves.client.warn(f"the survivors of a lost rank cannot save, since {why}; {left}", protected=True)
