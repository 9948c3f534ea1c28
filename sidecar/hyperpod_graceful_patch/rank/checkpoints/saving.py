"""One save by all ranks. It is marked whole only once every rank has said that it finished.

The ranks meet three times: when the folder is ready, when they have written, and when it is marked.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ... import log
from ...protocol import records
from ..client import NO_LINK, Answers, Exchange, RankClient
from ..errors import describe
from ..process_group import collective_timeout
from .store import Save, Store

ROUNDS = 3
_AFTER_FAILURE = 5.0
_FINE = ("",)
_MOVED = "@"  # before the name of the folder that rank 0 has chosen instead of an occupied one


class NotSaved(Exception):
    """The ranks are still in step, but there is no new whole checkpoint. The text says why."""


def tell_of_failure(client: RankClient, step: int, path: Path | str, reason: str, why: str) -> None:
    text = f"step {step} was not saved to {path}: {why}"
    if reason == "timer":  # Nobody has asked for this save, so nobody would see that it was refused.
        client.send(records.Incident(records.TIMED_SAVE_FAILED, f"{text}. Training goes on"))
    else:
        client.say(text)


@dataclass(frozen=True)
class Saver:
    client: RankClient
    store: Store | None
    private: Path  # our own folder, to which a save is moved

    def save(self, name: str, save: Save, write: Callable[[Save], object]) -> Save:
        """A save that the script did not ask for. In a drain an exception of `write` comes through."""
        client, store = self.client, self.store
        patience = None if client.stopping else collective_timeout()  # A drain has its own deadline.
        with client.rounds(name, ROUNDS) as exchange:
            save, problem = self._begin(exchange, save, patience)
            problem = problem or self._problem(self._write(exchange, save, write, patience))
            if problem:
                if store:
                    store.abandon(save)
                raise NotSaved(problem)
            # From here a peer may exit at any moment, and the supervisor may take that for a loss.
            client.ending = save.reason == "drain"
            if problem := self._commit(exchange, save, patience):
                raise NotSaved(problem)
        return save

    def mark(
        self, name: str, save: Save, write: Callable[[Save], object], then: Callable[[Save, str | None], None]
    ) -> threading.Thread | None:
        """A save of the script's own, which goes ahead whatever happens to us.

        `then` gets the reason why it is not marked, or None. Healthy ranks must not wait long for a
        stuck one, so this may return a thread that is still waiting, and will call `then` itself.
        """
        client, store = self.client, self.store
        with contextlib.ExitStack() as stack:
            exchange = stack.enter_context(client.rounds(name, ROUNDS))
            save, problem = self._begin(exchange, save, client.patience())
            # On a slow link rank 0 may only be late and still mark the save, so the other ranks carry on.
            is_given_up = problem and (store or not client.link_is_slow)
            if problem and store:
                store.unmark(save)
            began, written = time.monotonic(), ""
            try:
                write(dataclasses.replace(save, state=0) if is_given_up else save)
            except NotSaved as incomplete:
                written = str(incomplete)
            except Exception as error:
                self._fail(exchange, save, error)
                raise
            if is_given_up:
                then(save, problem)
                return None
            patience = min(client.patience() + time.monotonic() - began, collective_timeout() / 4)
            rounds = stack.pop_all()

        def finish() -> None:
            with rounds:
                problem = self._finish(exchange, save, written)
            then(save, problem)

        thread = threading.Thread(target=finish, daemon=True)
        thread.start()
        thread.join(0 if problem else patience)
        return thread if thread.is_alive() else None

    def _finish(self, exchange: Exchange, save: Save, written: str) -> str | None:
        patience = collective_timeout()
        problem = self._problem(exchange(written, patience)) or self._commit(exchange, save, patience)
        # After the loss of a rank the save may be half-written, so its marker stays for the next start.
        if problem and self.store and not self.client.broken:
            self.store.unmark(save)
        return problem

    def _begin(self, exchange: Exchange, save: Save, patience: float | None) -> tuple[Save, str | None]:
        offer = ""
        try:
            if self.store and (begun := self.store.begin(save)) != save:
                save, offer = begun, f"{_MOVED}{begun.folder.name}"
        except Exception as error:  # The other ranks must hear of it, whatever it is.
            log.ignored()
            offer = describe(error)
        answers = exchange(offer, patience)
        for answer in answers or ():
            if answer.startswith(_MOVED) and not self.store:
                save = save.moved_to(self.private / answer.removeprefix(_MOVED))
        return save, self._problem(answers and tuple({"" if a.startswith(_MOVED) else a for a in answers}))

    def _write(
        self, exchange: Exchange, save: Save, write: Callable[[Save], object], patience: float | None
    ) -> Answers:
        try:
            write(save)
        except NotSaved as incomplete:
            return exchange(str(incomplete), patience)
        except Exception as error:
            log.ignored()
            # The failure of such a save must not end training, provided that the other ranks came through.
            if save.reason in ("request", "timer") and (answers := exchange(describe(error), patience)):
                return answers
            self._fail(exchange, save, error)
            raise
        return exchange("", patience)

    def _fail(self, exchange: Exchange, save: Save, error: Exception) -> None:
        self.client.ending = True
        exchange(describe(error), _AFTER_FAILURE)
        self.client.say(f"step {save.step} was not saved to {save.path}: {describe(error)}")
        if self.store:
            self.store.abandon(save)

    def _commit(self, exchange: Exchange, save: Save, patience: float | None) -> str | None:
        if not self.store:
            return self._problem(exchange("", patience))
        try:
            self.store.commit(save)
        except Exception as error:
            log.ignored()
            self.store.unmark(save)  # The files are whole, so the script's own search may still use them.
            exchange(describe(error), patience)
            return describe(error)
        exchange("", patience)
        return None

    def _problem(self, answers: Answers) -> str | None:
        if answers == _FINE:
            return None
        return max(answers, key=len) if answers else self.client.broken or NO_LINK
