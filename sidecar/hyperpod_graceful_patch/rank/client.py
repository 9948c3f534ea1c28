"""This process as one of the attempt's ranks: it hears requests to save, and exchanges values with the rest.

The connection's thread answers requests, because the training thread may be inside a collective.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NoReturn

from .. import log
from ..core.agreement import Agreement, Progress, SaveDecision, Stage
from ..protocol import rank_link
from ..protocol.rank_link import SaveRequest
from . import restart, sigterm
from .connection import Connection
from .process_group import collective_timeout

INTERRUPTED = 128 + signal.SIGTERM
GAVE_UP = "a rank did not take part"
NO_LINK = "the ranks could not all be reached"

# Offers come from threads, so they are only late if a rank or its supervisor is frozen or holds the GIL.
PATIENCE = 20.0
_SLOW_LINK_PATIENCE = 2.0
_DRAIN_OFFER_PATIENCE = 120.0
_FLUSH_PATIENCE = 0.5
_MOST_FOLDERS = 4
_UNKNOWN_DEADLINE = 60.0

Answers = tuple[str, ...] | None
# Takes this rank's value and the seconds to wait for the others', None being no limit.
Exchange = Callable[[str, float | None], Answers]


class RankClient:
    def __init__(self, connection: Connection) -> None:
        self.send = connection.send
        self.framework = ""
        self.rank, self.world = 0, 1
        self.stopping = False  # A drain has asked this rank to save and exit.
        self.deadline = 0.0  # of that drain, by the monotonic clock
        self.broken: str | None = None  # why no checkpoint can become whole any more
        # The training thread is about to exit by itself, so the loss of a peer must not cut it short.
        self.ending = False
        self.on_stop: Callable[[], None] = lambda: None  # called on the connection's thread
        self.on_loss: Callable[[rank_link.Suspect | rank_link.Lost], None] = lambda _: None  # likewise
        self.is_surviving = False  # A rank is lost, and this one stays for the survivors' save.
        self.before_exit: Callable[[], None] = lambda: None  # for an exit that skips `finally`
        self._agreement = Agreement()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._awaited: dict[str, Callable[[Answers], None]] = {}
        self._overdue: list[Answers] = [None]  # empty while the last exchange that timed out has no answer
        self._listen: Callable[[], None] | None = lambda: connection.listen(self._receive)

    @property
    def in_loop(self) -> bool:
        return self._agreement.stage in (Stage.WARMING_UP, Stage.TRAINING)

    @property
    def link_is_slow(self) -> bool:
        return not self._overdue

    def say(self, text: str, is_agreed: bool = False) -> None:
        log.debug("%s", text)
        self.send(rank_link.LogLine(text, is_agreed))

    def warn(self, text: str, protected: bool = False) -> None:
        log.debug("warning: %s", text)
        self.send(rank_link.StartupWarning(text, protected))

    # For the training thread.

    def join(self, rank: int, world: int) -> None:
        """From here the rank can take part in exchanges. It gets requests only once it has entered a loop."""
        self.rank, self.world = rank, world
        if listen := self._listen:
            self._listen = None
            self.send(rank_link.Announce("training", rank, world))
            listen()

    def enter(self, framework: str, rank: int, world: int, stage: Stage) -> None:
        with self._lock:
            self.join(rank, world)
            self.framework = framework
            self.ending = False
            self._agreement.advance()
            self._agreement.stage = stage
            sigterm.shield_rank(is_training=stage is Stage.TRAINING)
            self.announce("training")

    def announce(
        self,
        state: Literal["training", "finished", "left"],
        step: int | None = None,
        folders: Sequence[str] = (),
    ) -> None:
        if state != "training":
            sigterm.shield_rank(is_training=False)
        self.send(rank_link.Loop(state, self.framework, self.rank, step, tuple(folders[-_MOST_FOLDERS:])))

    def at_safe_point(self, batch: int = 0) -> list[SaveRequest]:
        """Returns the requests that are due, which happens on every rank at the same point."""
        agreement = self._agreement
        with self._lock:
            if agreement.requests:
                self._await_offers()
            if agreement.stage is not Stage.TRAINING:  # Only now has the framework set its own handlers.
                sigterm.shield_rank(is_training=True)
            agreement.stage = Stage.TRAINING
            return agreement.advance(batch)

    def take(self, requests: list[SaveRequest]) -> None:
        """The caller answers these requests, so they are not due again."""
        with self._lock:
            self._agreement.forget(requests)

    def decline(self, requests: list[SaveRequest], why: str, wants_signal: bool = False) -> None:
        self.take(requests)
        for request in requests:
            log.debug("declining %s: %s", request, why)
            self.send(rank_link.Declined(request.id, why, wants_signal and request.stop))

    def finish(self, folders: Sequence[str] = ()) -> None:
        """The loop has reached its last step. After a stop request the script runs on to its end."""
        with self._lock:
            self._agreement.advance()
            self._agreement.stage = Stage.FINISHED
            self.announce("finished", folders=folders)
            for request in list(self._agreement.requests):
                self._too_late(request)

    def leave(self, why: str) -> None:
        with self._lock:
            self._agreement.stage = Stage.OUTSIDE
            self.announce("left")
            self.decline(list(self._agreement.requests), why, wants_signal=True)

    def restart_all(self, plan: str) -> None:
        """Has every rank start its script again. Returns only if they cannot be told."""
        if self.world == 1:
            with self._lock:
                self._restart(plan)
        else:
            self.send(rank_link.SaveDue(f"{rank_link.RESTART}{restart.Start.number} {plan}"))
            with self._lock:
                self._changed.wait_for(lambda: self.broken, self.patience())

    def exit_now(self, code: int = INTERRUPTED) -> NoReturn:
        """Ends the rank from any thread, wherever the training thread is."""
        _exit_now(self.before_exit, code)

    def post(self, name: str, value: str) -> list[Answers]:
        """Takes part in an exchange without waiting. The list gets the answer when it comes."""
        answer: list[Answers] = []
        with self._lock:
            self._offer(name, value, answer.append)
        return answer

    def exchange(self, name: str, value: str, patience: float | None) -> Answers:
        """The distinct values of all ranks, or None if they cannot all be had in time."""
        with self._lock:
            answer = self.post(name, value)
            if not self._changed.wait_for(lambda: answer, patience):
                log.debug("the exchange %s has no answer after %s seconds", name, patience)
                self._overdue = answer
        return answer[0] if answer else None

    @contextlib.contextmanager
    def rounds(self, name: str, count: int) -> Iterator[Exchange]:
        """So many exchanges in a row. A rank that leaves early offers GAVE_UP in the rest, so none waits."""
        names = (f"{name}/{number}" for number in range(count))
        try:
            yield lambda value, patience: self.exchange(next(names), value, patience)
        finally:
            for left in names:
                self.post(left, GAVE_UP)

    def _await_offers(self) -> None:
        patience = _DRAIN_OFFER_PATIENCE if self.stopping else self.patience()
        if not self._changed.wait_for(lambda: not self._agreement.must_wait, patience):
            late = [request for request, after in self._agreement.requests.items() if after is None]
            self.decline(late, "a rank did not say which step it is in", wants_signal=True)
            for request in late:  # Ranks that did hear every offer must not wait for this one to save.
                self._overdue = self.post(save_name([request]), GAVE_UP)

    def patience(self) -> float:
        """How long healthy training may be held up by a wait for the other ranks' clients."""
        return min(_SLOW_LINK_PATIENCE if self.link_is_slow else PATIENCE, collective_timeout())

    # With the lock held, on either thread.

    def _offer(self, name: str, value: str, then: Callable[[Answers], None]) -> None:
        if self.broken:
            then(None)
        elif self.world == 1:
            then((value,))
        else:
            self._awaited[name] = then
            local = os.environ.get("LOCAL_WORLD_SIZE") == str(self.world)
            self.send(rank_link.Offer(name, value, self.world, local, self.rank))

    def _restart(self, plan: str) -> None:
        if self.stopping:  # Nothing has been trained, so the drain has nothing to wait for.
            self.exit_now()
        self.decline(list(self._agreement.requests), "the script is starting again")
        _clean_up(self.before_exit)
        restart.restart(plan)

    def _too_late(self, request: SaveRequest) -> None:
        self._agreement.forget([request])
        if not request.stop:
            self.decline([request], "training has reached its last step")

    # On the connection's thread.

    def _receive(self, message: object) -> None:
        with self._lock:
            if isinstance(message, SaveRequest) and message.id.startswith(rank_link.RESTART):
                number, _, plan = message.id.removeprefix(rank_link.RESTART).partition(" ")
                if number == str(restart.Start.number):  # Several ranks may have asked at once.
                    self._restart(plan)
            elif isinstance(message, SaveRequest):
                if message.stop:
                    self.deadline = time.monotonic() + (
                        _UNKNOWN_DEADLINE if message.seconds is None else message.seconds
                    )
                    self.stopping = True
                    self.on_stop()
                progress = self._agreement.offer(message)
                self._offer(f"position/{message.id}", str(progress), functools.partial(self._settle, message))
            elif isinstance(message, rank_link.Exchanged) and message.name in self._awaited:
                self._awaited.pop(message.name)(message.values)
            elif isinstance(message, rank_link.Broken):
                self._break(message.why)
            elif isinstance(message, rank_link.Suspect | rank_link.Lost):
                self.on_loss(message)
            self._changed.notify_all()

    def _settle(self, request: SaveRequest, values: Answers) -> None:
        if request not in self._agreement.requests:
            return
        decision = self._agreement.settle(request, None if values is None else map(Progress.parse, values))
        log.debug("%s: the ranks are at %s, so the decision is %s", request, values, decision.name)
        if decision is SaveDecision.FINISHED or self._agreement.stage is Stage.FINISHED:
            self._too_late(request)
        elif decision is SaveDecision.NOTHING_TO_SAVE:
            self.decline([request], "no step had finished, so there was nothing new to save")
            _exit_now(self.before_exit)
        elif decision is SaveDecision.IMPOSSIBLE:
            self._give_up(request, "a rank is outside its training loop" if values else NO_LINK)

    def _break(self, why: str) -> None:
        self.broken = self.broken or why
        while self._awaited:
            self._awaited.popitem()[1](None)
        for request in list(self._agreement.requests):
            self._give_up(request, why)
        self._exit_if_hopeless()

    def _give_up(self, request: SaveRequest, why: str) -> None:
        must_exit = (self.broken is not None or self.is_surviving) and self.in_loop
        self.decline([request], self.broken or why, wants_signal=not must_exit)
        self._exit_if_hopeless()

    def _exit_if_hopeless(self) -> None:
        if self.broken and self.stopping and self.in_loop and not (self.ending or self.is_surviving):
            _exit_now(self.before_exit)


def save_name(requests: list[SaveRequest]) -> str:
    """The name of the exchange in which the ranks meet to answer these requests."""
    return f"save/{min(request.id for request in requests)}"


def _exit_now(clean_up: Callable[[], None], code: int = INTERRUPTED) -> NoReturn:
    threading.Timer(_FLUSH_PATIENCE, os._exit, [code]).start()
    try:
        _clean_up(clean_up)
    finally:
        os._exit(code)


def _clean_up(more: Callable[[], None]) -> None:
    # DataLoader workers would take seconds to notice that their rank is gone.
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            if child.daemon:
                child.terminate()
    sys.stdout.flush()
    sys.stderr.flush()
    more()


@functools.cache
def _of_process(_pid: int) -> RankClient | None:
    try:
        return RankClient(Connection())
    except OSError:
        log.ignored()
        return None


def current() -> RankClient | None:
    """This process's client, or None if there is no supervisor. A forked child does not inherit it."""
    return _of_process(os.getpid())
