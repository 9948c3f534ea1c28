"""One save by all ranks. It is marked whole only once every rank has said that it finished."""

import time
from collections.abc import Callable

from ... import protocol
from ..member import NO_LINK, Answers, Exchange, Member
from .store import Save, Store

# How long a rank waits for the others when training is to go on. A callback can ask for a save on
# one rank alone. In a drain there is no such limit: the agent's deadline is the limit.
PATIENCE = 20.0
ROUNDS = 3  # ready, written, marked
_AFTER_FAILURE = 5.0
_FINE = ("",)


class NotSaved(Exception):
    """The ranks are still in step, but there is no new whole checkpoint. The text says why."""


class Unmarked(NotSaved):
    """The framework's save went ahead as it would have without us, but we cannot vouch for it."""


def save_together(
    member: Member, store: Store | None, name: str, save: Save, write: Callable[[], object]
) -> protocol.Checkpoint:
    """`write` is the framework's own saving. Its exception comes through, unless training can go on."""
    began = time.monotonic()
    with member.rounds(name, ROUNDS) as exchange:
        ready = exchange(_on_rank_zero(store, Store.begin, save), PATIENCE if save.scheduled else None)
        if ready != _FINE:
            if store:
                store.unmark(save)
            if not save.scheduled:
                raise NotSaved(why(member, ready))
            write()
            if not store:  # rank 0 may only be late, and can then still mark it
                exchange("", 0)
                exchange("", 0)
            raise Unmarked(why(member, ready))

        written = _write(member, store, exchange, save, write)
        if written is None and save.scheduled and not member.broken:  # only the link was lost
            if store:
                store.unmark(save)
            raise Unmarked(NO_LINK)
        if written != _FINE:
            if store:
                store.abandon(save)
            raise NotSaved(why(member, written))
        marked = exchange(_on_rank_zero(store, Store.commit, save), None)
        if marked != _FINE:
            if store and save.folder not in store.own:
                store.unmark(save)  # it is whole, so the script's own search may have it
            raise Unmarked(why(member, marked))
    return protocol.Checkpoint(save.step, str(save.path), time.monotonic() - began, time.time(), save.reason)


def why(member: Member, answers: Answers) -> str:
    return max(answers, key=len) if answers else member.broken or NO_LINK


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:300]
    return text if type(error).__name__ == "Unsupported" else f"{type(error).__name__}: {text}"


def _write(
    member: Member, store: Store | None, exchange: Exchange, save: Save, write: Callable[[], object]
) -> Answers:
    try:
        write()
    except Exception as error:
        # A save that someone asked for must not end training, provided that the other ranks came through.
        survivable = save.reason == "request"
        member.ending = not survivable
        answers = exchange(describe(error), PATIENCE if survivable else _AFTER_FAILURE)
        if survivable and answers:
            return answers
        member.send(protocol.Say(f"step {save.step} was not saved to {save.path}: {describe(error)}"))
        if store:
            store.abandon(save)
        raise
    answers = exchange("", None)
    # From here a peer may exit at any moment, and the agent may take that for a loss.
    member.ending = save.reason == "drain"
    return answers


def _on_rank_zero(store: Store | None, action: Callable[[Store, Save], None], save: Save) -> str:
    try:
        if store:
            action(store, save)
    except Exception as error:  # the other ranks must hear of it, whatever it is
        return describe(error)
    return ""
