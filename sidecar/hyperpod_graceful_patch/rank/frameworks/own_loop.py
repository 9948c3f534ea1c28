"""A training loop that the script has written itself. It saves and loads, and we agree, mark and find."""

import atexit
import contextlib
import gc
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from ... import variables, waiting
from ...core.agreement import Stage
from ...protocol import rank_link, records
from ...protocol.rank_link import SaveRequest
from ..checkpoints import choosing, markers, resuming
from ..checkpoints.choosing import Choice, Wishes
from ..checkpoints.identity import Identity, digest
from ..checkpoints.saving import tell_of_failure
from ..checkpoints.state import optimizers
from ..checkpoints.store import Save, Store
from ..checkpoints.trace import Trace
from ..client import GAVE_UP, INTERRUPTED, NO_LINK, Answers, RankClient
from ..errors import describe
from ..process_group import collective_timeout, rank_and_world
from ..timer import Timer, reason_for

FRAMEWORK = "loop"
# It is hidden, since scripts list their own folder to find checkpoints and to delete old ones.
_OWN_FOLDER = ".hyperpod-graceful"
_SAVED_BY = "saved-by-rank-"
_VISIBLE_WITHIN = 3.0
_SHORT_PATIENCE = 1.0  # once some rank has left out an earlier saved(), so that not every save stalls
_NOT_BY_ALL = "saved() was not called by every rank"
_ONLY_STOPS = "the loop calls should_stop(), and only one that calls should_save() can save and go on"


class OwnLoop:
    def __init__(self, client: RankClient) -> None:
        self._client, self._timer = client, Timer(client)
        self._stores: dict[Path, Store] = {}  # rank 0's, by folder
        self._calls = self._searches = self._saves = 0  # `_saves` counts those since the last call
        self._due: list[SaveRequest] = []  # the requests that the script has been told to save for
        self._called_at = self._last_saved_at = time.monotonic()
        self._asks_to_save = False  # whether should_save() was called since the last should_stop()
        self._resumed_step: int | None = None
        self._resumed_bytes: int | None = None
        self._marking: threading.Thread | None = None
        self._trace: Trace | None = None

    def should_save(self) -> bool:
        if self._due:
            self._give_up("should_save() returned True, but saved() was not called before its next call")
        self._asks_to_save = True
        due = self._safe_point()
        if self._trace and self._trace.wants_save(self._calls):
            due.append(SaveRequest(Trace.REQUEST, stop=False))
        if due:
            self._client.take(due)
            self._client.ending = reason_for(due) == "drain"
            self._timer.hold()
            self._due = due
        return bool(due)

    def should_stop(self) -> bool:
        client = self._client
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
        client = self._client
        if client.in_loop and client.framework != FRAMEWORK:  # A framework's loop marks its own saves.
            return
        client.join(*rank_and_world())
        due, self._due, self._saves = self._due, [], self._saves + 1
        reason = reason_for(due) if due else "periodic"
        began = self._called_at if self._calls else time.monotonic()
        name = f"saved/{self._calls}/{self._saves}"

        def mark() -> None:
            if problem := self._mark(name, step, path, reason):
                tell_of_failure(client, step, path, reason, problem)
                client.decline(due, problem)
            else:
                self._report(step, path, reason, began, due)

        is_still_alone = self._marking is not None and self._marking.is_alive() and reason != "drain"
        self._marking = threading.Thread(target=mark, daemon=True)
        self._marking.start()
        # Rank 0 often writes alone, and in a drain the others must outlast it.
        waits_for_rank_zero = reason == "drain" and client.rank
        patience = _SHORT_PATIENCE if is_still_alone else client.patience() + 2 * (time.monotonic() - began)
        self._marking.join(collective_timeout() if waits_for_rank_zero else patience)
        if due:
            self._timer.release(time.monotonic() - began)
        if self._marking.is_alive() and (client.rank == 0 or reason == "drain"):
            client.say(f"{path} is not marked as whole yet: {_NOT_BY_ALL}")
            client.decline([request for request in due if request.stop], _NOT_BY_ALL)
        if reason == "drain":
            self._exit()

    def latest(self, folder: str) -> tuple[int, str] | None:
        client, root = self._client, Path(folder)
        client.join(*rank_and_world())
        self._searches += 1
        store = self._new_store(root)
        markers.remove(
            root / store.search.subfolders[0], f"{_SAVED_BY}{client.rank}-*"
        )  # of an earlier start
        wishes = Wishes(other_folders=False, any_script=True, only_requested=Trace.is_comparing())
        name = f"latest/{self._searches}"
        start = resuming.agree(
            client, store if client.rank == 0 else None, name, root, wishes, client.patience()
        )
        if start is None:
            client.say(f"latest() was not called by every rank in time, so each looks in {folder} by itself")
        choice: Choice = start.choice if start else choosing.choose(client, store, wishes)
        self._stores[root] = store
        if choice.path is None:
            if client.rank == 0 and (why := _why_none(root, store)):
                client.warn(f"latest() finds no checkpoint in {folder}: {why}", protected=True)
            return None
        marker = store.own.get(Path(choice.folder or ""))
        self._resumed_step, self._resumed_bytes = choice.step, marker.size if marker else None
        return choice.step, choice.path

    def _safe_point(self) -> list[SaveRequest]:
        client = self._client
        if not client.in_loop:
            self._enter()
        if client.framework != FRAMEWORK:  # A framework's loop saves and stops by itself.
            return []
        if self._trace and self._trace.recording:
            self._trace.step(self._trace.next_step(), *_trained())
        self._calls, self._saves, self._called_at = self._calls + 1, 0, time.monotonic()
        return client.at_safe_point()

    def _enter(self) -> None:
        client = self._client
        client.on_stop, client.before_exit = self._claim, self._release
        client.enter(FRAMEWORK, *rank_and_world(), Stage.TRAINING)
        if self._resumed_step is not None:
            client.announce("training", self._resumed_step)
        if folder := os.environ.get(variables.TRACE):
            self._trace = Trace(folder, client.rank, client.world, self._resumed_step, lambda _: {})
        self._last_saved_at = time.monotonic()
        # In a comparison, timed saves could make the script delete the checkpoint that it resumes from.
        if client.rank == 0 and not Trace.is_comparing():
            self._timer.start(self._resumed_bytes)
        atexit.register(self._at_exit)

    def _mark(self, name: str, step: int, path: str, reason: str) -> str | None:
        """Returns why the checkpoint is not whole, or None."""
        client = self._client
        with client.rounds(name, 2) as exchange:
            steps = exchange(str(step), collective_timeout())
            if steps is None and not client.broken:
                return self._mark_without_link(step, Path(path), reason)
            if problem := _disagreement(steps, client.broken):
                return problem
            try:
                if client.rank == 0:
                    self._point_to(step, Path(path), reason)
            except Exception as error:
                problem = str(error) if isinstance(error, FileNotFoundError) else describe(error)
            answers = exchange(problem or "", collective_timeout())
        if client.rank == 0:
            return problem
        return (max(answers, key=len) or None) if answers else client.broken or NO_LINK

    def _mark_without_link(self, step: int, path: Path, reason: str) -> str | None:
        """The ranks share the checkpoint's volume, so each says in a file there that it has finished."""
        client, store = self._client, self._store_for(path)
        folder = store.output / store.search.subfolders[0]
        notes = [folder / f"{_SAVED_BY}{rank}-{step}" for rank in range(client.world)]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            notes[client.rank].touch()
            if client.rank:  # Rank 0 deletes the notes once the checkpoint is marked.
                return (
                    None
                    if waiting.until(
                        lambda: not notes[client.rank].exists(), time.monotonic() + collective_timeout(), 0.1
                    )
                    else _NOT_BY_ALL
                )
            if not waiting.until(
                lambda: all(map(Path.exists, notes)), time.monotonic() + collective_timeout(), 0.1
            ):
                return _NOT_BY_ALL
            self._point_to(step, path, reason)
        except OSError as error:
            return describe(error)
        markers.remove(folder, f"{_SAVED_BY}*-{step}")
        return None

    def _store_for(self, path: Path) -> Store:
        holding = [root for root in self._stores if path.is_relative_to(root)]
        root = max(holding, key=lambda each: len(each.parts)) if holding else [path.parent, *self._stores][-1]
        if root not in self._stores:  # The script has not called latest().
            store = self._stores[root] = self._new_store(root)
            store.adopt(
                store.search.of_this_loop(store.search.in_folder(root), None), self._client.world, None
            )
        return self._stores[root]

    def _point_to(self, step: int, path: Path, reason: str) -> None:
        waiting.until(path.exists, time.monotonic() + _VISIBLE_WITHIN * (self._client.world > 1), 0.1)
        store = self._store_for(path)
        folder = store.output / store.search.subfolders[0] / f"points-to-{digest(f'{path} {step}')}"
        save = store.begin(Save(folder, step, reason, str(path)))
        try:
            store.commit(save)
            store.prune(save, ())  # It deletes only markers whose checkpoint is gone.
        except OSError:
            store.unmark(save)
            raise
        finally:
            if not self._client.stopping:
                store.claim.release()

    def _new_store(self, root: Path) -> Store:
        identity = Identity.of(FRAMEWORK, root, [], self._client.world)
        return Store(identity, root, (f"{_OWN_FOLDER}/{digest(identity.run)}",), self._client.say)

    def _report(self, step: int, path: str, reason: str, began: float, due: list[SaveRequest]) -> None:
        now, store = time.monotonic(), next(reversed(self._stores.values()), None)
        kept, self._last_saved_at = max(0.0, began - self._last_saved_at), now
        loop = store.search.identity.loop if store else None
        checkpoint = records.Checkpoint(step, path, now - began, time.time(), reason, kept, loop)
        self._client.send(rank_link.Saved(checkpoint, tuple(request.id for request in due)))
        # The time before a save that we did not ask for may hold an evaluation, so it is no measure.
        self._timer.reset(checkpoint.seconds if due else None)
        if self._trace and any(request.id == Trace.REQUEST for request in due):
            self._trace.saved(step)

    def _give_up(self, why: str) -> None:
        client, due, self._due = self._client, self._due, []
        client.post(f"saved/{self._calls}/{self._saves + 1}/0", GAVE_UP)
        client.say(why)
        client.decline(due, why)
        self._timer.release(None)
        if reason_for(due) == "drain":
            self._exit()

    def _claim(self) -> None:
        for store in list(self._stores.values()) if self._client.rank == 0 else ():
            store.claim.take()

    def _release(self) -> None:
        for store in self._stores.values():
            store.claim.release()

    def _exit(self) -> None:
        self._client.ending = True
        raise SystemExit(INTERRUPTED)

    def _at_exit(self) -> None:
        """Only the script knows its last step. One that ends unasked and with no error has reached it."""
        client = self._client
        self._timer.stop()
        if client.in_loop and getattr(sys, "last_value", None) is not None:
            client.leave("the script raised an exception")
        elif client.in_loop and not client.ending:
            if self._marking:
                self._marking.join(client.patience())
            if self._trace and self._trace.recording:
                self._trace.end()
            client.finish()
            for store in self._stores.values() if client.rank == 0 else ():
                store.finish()
        self._release()


def _why_none(root: Path, store: Store) -> str | None:
    """A script that starts at step 0 may go on to delete what is there, so that must not pass in silence."""
    if {each.name for each in root.glob(f"{_OWN_FOLDER}/*")} - {digest(store.search.identity.run)}:
        return "those there are another run's. To resume them, give its run-id"
    with contextlib.suppress(OSError), os.scandir(root) as entries:
        if name := next((each.name for each in entries if not each.name.startswith((".", "_"))), None):
            how = "To begin from one, load it when latest() returns None"
            return f"it has files such as {name}, but saved() has marked none for this script. {how}"
    return None


def _disagreement(steps: Answers, broken: str | None) -> str | None:
    if steps is None or GAVE_UP in steps:
        return broken or _NOT_BY_ALL
    return f"the ranks called saved() with different steps: {', '.join(steps)}" if len(steps) > 1 else None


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
