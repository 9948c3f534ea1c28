"""What the functions of rank/public.py do."""

import atexit
import gc
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from .... import log
from ....core.agreement import Stage
from ....protocol import rank_link
from ....protocol.rank_link import SaveRequest
from ...checkpoints import agreeing, choosing
from ...checkpoints.identity import Identity
from ...checkpoints.saving import tell_of_failure
from ...checkpoints.state import optimizers
from ...checkpoints.store import Store
from ...checkpoints.trace import Trace
from ...client import GAVE_UP, RankClient
from ...process_group import collective_timeout, rank_and_world
from ...timer import reason_for
from ..loop import OWN_LOOP, Loop
from . import marking

_SHORT_PATIENCE = 1.0  # once some rank has left out an earlier saved(), so that not every save stalls
_ONLY_STOPS = "the loop calls should_stop(), and only one that calls should_save() can save and go on"


class OwnLoop(Loop):
    framework = OWN_LOOP
    # The folder is hidden, since scripts list their own folder to find checkpoints and to delete old ones.
    own_folder = ".hyperpod-graceful"

    def __init__(self, client: RankClient) -> None:
        super().__init__(client)
        self._calls = self._searches = self._saves = 0  # `_saves` counts those since the last call
        self._due: list[SaveRequest] = []  # the requests that the script has been told to save for
        self._called_at = time.monotonic()
        self._asks_to_save = False  # whether should_save() was called since the last should_stop()
        self._resumed_step: int | None = None
        self._resumed_bytes: int | None = None

    def should_save(self) -> bool:
        if self._due:
            self._give_up("should_save() returned True, but saved() was not called before its next call")
        self._asks_to_save = True
        due = self._safe_point()
        if self.trace and self.trace.wants_save(self._calls):
            due.append(SaveRequest(Trace.REQUEST, stop=False))
        if due:
            self.client.take(due)
            self.client.ending = reason_for(due) == "drain"
            self.timer.hold()
            self._due = due
        return bool(due)

    def should_stop(self) -> bool:
        client = self.client
        if self._asks_to_save:  # In a loop that calls both, should_save() answers the requests.
            self._asks_to_save = False
        elif not client.ending and (due := self._safe_point()):
            if any(request.id.startswith(rank_link.TIMED) for request in due):
                client.warn(f"no timed saves: {_ONLY_STOPS}", protected=True)
            client.decline([request for request in due if not request.stop], _ONLY_STOPS)
            client.take(due)
            self._due = [request for request in due if request.stop]
            client.ending = bool(self._due)
        return client.ending

    def saved(self, step: int, path: str) -> None:
        client = self.client
        if client.in_loop and client.framework != OWN_LOOP:  # A framework's loop marks its own saves.
            return
        client.join(*rank_and_world())
        due, self._due, self._saves = self._due, [], self._saves + 1
        reason = reason_for(due) if due else "periodic"
        began = self._called_at if self._calls else time.monotonic()
        name = f"saved/{self._calls}/{self._saves}"

        def mark() -> None:
            store = self._store_for(Path(path))
            if problem := marking.mark(client, store, name, step, Path(path), reason):
                tell_of_failure(client, step, path, reason, problem)
                client.decline(due, problem)
                return
            # The time before a save that we did not ask for may hold an evaluation, so it is no measure.
            self.report(self.record(step, path, reason, began, store.search.identity.loop), due, bool(due))
            if self.trace and any(request.id == Trace.REQUEST for request in due):
                self.trace.saved(step)

        is_still_alone = self.marker_thread and self.marker_thread.is_alive() and reason != "drain"
        self.marker_thread = threading.Thread(target=mark, daemon=True)
        self.marker_thread.start()
        # Rank 0 often writes alone, and in a drain the other ranks must not exit before it has finished.
        waits_for_rank_zero = reason == "drain" and client.rank
        patience = _SHORT_PATIENCE if is_still_alone else client.patience() + 2 * (time.monotonic() - began)
        self.marker_thread.join(collective_timeout() if waits_for_rank_zero else patience)
        if due:
            self.timer.release(time.monotonic() - began)
        if self.marker_thread.is_alive() and (client.rank == 0 or reason == "drain"):
            client.say(f"{path} is not marked as whole yet: {marking.NOT_BY_ALL}")
            client.decline([request for request in due if request.stop], marking.NOT_BY_ALL)
        if reason == "drain":
            self.stop()

    def latest(self, folder: str) -> tuple[int, str] | None:
        client, root = self.client, Path(folder)
        client.join(*rank_and_world())
        self._searches += 1
        store = self._open(root)
        marking.remove_old_notes(store, client.rank)
        options = choosing.SearchOptions(
            other_folders=False, any_script=True, only_requested=Trace.is_comparing()
        )
        name, chooser = f"latest/{self._searches}", store if client.rank == 0 else None
        choice = agreeing.agree(client, chooser, name, root, options, client.patience())
        if choice is None:
            client.say(f"latest() was not called by every rank in time, so each looks in {folder} by itself")
            choice = choosing.choose(client, store, options)
        if choice.path is None:
            if client.rank == 0 and (why := _why_none(store)):
                client.warn(f"latest() finds no checkpoint in {folder}: {why}", protected=True)
            return None
        marker = store.own.get(Path(choice.folder or ""))
        self._resumed_step, self._resumed_bytes = choice.step, marker.size if marker else None
        return choice.step, choice.path

    def _safe_point(self) -> list[SaveRequest]:
        client = self.client
        if not client.in_loop:
            self._enter()
        if client.framework != OWN_LOOP:  # A framework's loop saves and stops by itself.
            return []
        if self.trace and self.trace.recording:
            self.trace.step(self.trace.next_step(), *_trained())
        self._calls, self._saves, self._called_at = self._calls + 1, 0, time.monotonic()
        return client.at_safe_point()

    def _enter(self) -> None:
        self.enter(*rank_and_world(), Stage.TRAINING)
        if self._resumed_step is not None:
            self.client.announce("training", self._resumed_step)
        self.start_trace(self._resumed_step, lambda _: {})
        # In a comparison, timed saves could make the script delete the checkpoint that it resumes from.
        if self.client.rank == 0 and not Trace.is_comparing():
            self.timer.start(self._resumed_bytes)
        atexit.register(self._at_exit)

    def _open(self, root: Path) -> Store:
        return self.open_store(Identity.of(self.framework, root, [], self.client.world), root)

    def _store_for(self, path: Path) -> Store:
        """That of the nearest folder above the path that latest() was given, or else of the last one."""
        holding = [root for root in self.stores if path.is_relative_to(root)]
        root = max(holding, key=lambda each: len(each.parts)) if holding else [path.parent, *self.stores][-1]
        if root not in self.stores:  # The script has not called latest().
            store = self._open(root)
            if self.client.rank == 0:
                found = store.search.of_this_loop(store.search.in_folder(root), None)
                store.adopt(found, self.client.world, None)
        return self.stores[root]

    def _give_up(self, why: str) -> None:
        client, due, self._due = self.client, self._due, []
        client.post(f"saved/{self._calls}/{self._saves + 1}/0", GAVE_UP)
        client.say(why)
        client.decline(due, why)
        self.timer.release(None)
        if reason_for(due) == "drain":
            self.stop()

    def _at_exit(self) -> None:
        """Only the script knows its last step. One that ends unasked and with no error has reached it."""
        client = self.client
        self.timer.stop()
        if client.in_loop and getattr(sys, "last_value", None) is not None:
            client.leave("the script raised an exception")
        elif client.in_loop and not client.ending:
            if self.trace and self.trace.recording:
                self.trace.end()
            self.reach_last_step(client.patience())
        self.close()


def _why_none(store: Store) -> str | None:
    """A script that starts at step 0 may go on to delete what is there, so that must not pass in silence."""
    if {*store.private.parent.glob("*")} - {store.private}:
        return "those there are another run's. To resume them, give its run-id"
    with log.suppress(OSError), os.scandir(store.output) as entries:
        if name := next((each.name for each in entries if not each.name.startswith((".", "_"))), None):
            how = "To begin from one, load it when latest() returns None"
            return f"it has files such as {name}, but saved() has marked none for this script. {how}"
    return None


def _trained() -> tuple[list[float], dict[str, Any], dict[str, Any]]:
    """For a rehearsal. The script's optimizers are found among all objects, and lead to its weights."""
    torch: Any = sys.modules.get("torch")
    found = [each for each in gc.get_objects() if torch and issubclass(type(each), torch.optim.Optimizer)]
    found = [each for each in found if not hasattr(each, "optimizer")]  # Accelerate's only wraps another.
    if not found and Trace.is_comparing():  # With nothing to compare, any resume would pass.
        raise RuntimeError("rehearse --compare finds the weights by a torch optimizer, and there is none")
    found.sort(key=lambda each: [len(group["params"]) for group in each.param_groups])
    parameters = (each for optimizer in found for group in optimizer.param_groups for each in group["params"])
    named = {f"parameter {index}": each for index, each in enumerate(parameters)}
    return optimizers.rates(found), named, optimizers.state(found, {id(each): n for n, each in named.items()})
