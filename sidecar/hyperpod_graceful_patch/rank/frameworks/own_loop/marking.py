"""Marks a checkpoint that the script has written, once every rank has called saved()."""

import time
from collections.abc import Callable
from pathlib import Path

from .... import log, waiting
from ...checkpoints import markers
from ...checkpoints.identity import digest
from ...checkpoints.store import Save, Store
from ...client import GAVE_UP, NO_LINK, RankClient
from ...errors import describe
from ...process_group import collective_timeout

NOT_BY_ALL = "saved() was not called by every rank"
_SAVED_BY = "saved-by-rank-"
_VISIBLE_WITHIN = 3.0


def mark(client: RankClient, store: Store, name: str, step: int, path: Path, reason: str) -> str | None:
    """Returns why the checkpoint is not whole, or None."""
    save = Save(store.private / f"points-to-{digest(f'{path} {step}')}", step, reason, str(path))
    with client.rounds(name, 2) as exchange:
        steps = exchange(str(step), collective_timeout())
        if steps is None and not client.broken:
            return _mark_without_link(client, store, save)
        if steps is None or GAVE_UP in steps:
            return client.broken or NOT_BY_ALL
        if len(steps) > 1:
            return f"the ranks called saved() with different steps: {', '.join(steps)}"
        problem = _write_marker(client, store, save) if client.rank == 0 else None
        answers = exchange(problem or "", collective_timeout())
    if client.rank == 0:
        return problem
    return (max(answers, key=len) or None) if answers else client.broken or NO_LINK


def remove_old_notes(store: Store, rank: int) -> None:
    """A note of an earlier start would vouch for a save that this rank has not finished yet."""
    markers.remove(store.private, f"{_SAVED_BY}{rank}-*")


def _mark_without_link(client: RankClient, store: Store, save: Save) -> str | None:
    """The ranks share the checkpoint's volume, so each says in a note there that it has finished."""
    notes = [store.private / f"{_SAVED_BY}{rank}-{save.step}" for rank in range(client.world)]
    try:
        store.private.mkdir(parents=True, exist_ok=True)
        notes[client.rank].touch()
        if client.rank:  # Rank 0 deletes the notes once the checkpoint is marked.
            return (
                None if _within(collective_timeout(), lambda: not notes[client.rank].exists()) else NOT_BY_ALL
            )
        if not _within(collective_timeout(), lambda: all(map(Path.exists, notes))):
            return NOT_BY_ALL
    except OSError as error:
        log.ignored()
        return describe(error)
    if not (problem := _write_marker(client, store, save)):
        markers.remove(store.private, f"{_SAVED_BY}*-{save.step}")
    return problem


def _write_marker(client: RankClient, store: Store, save: Save) -> str | None:
    try:
        # Another rank may have written the checkpoint, and a network volume shows that late.
        _within(_VISIBLE_WITHIN * (client.world > 1), save.path.exists)
        save = store.begin(save)
        store.commit(save)
        store.prune(save, ())  # It deletes only markers whose checkpoint is gone.
    except Exception as error:
        log.ignored()
        store.unmark(save)
        return str(error) if isinstance(error, FileNotFoundError) else describe(error)
    finally:
        if not client.stopping:
            store.save_lock.release()
    return None


def _within(seconds: float, condition: Callable[[], bool]) -> bool:
    return waiting.until(condition, time.monotonic() + seconds, 0.1)
