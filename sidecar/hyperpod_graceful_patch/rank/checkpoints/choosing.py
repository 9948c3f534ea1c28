"""Rank 0's choice of the checkpoint to resume from, and what it passes by on the way."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ... import codec, protocol, waiting
from ...protocol import Verbatim
from ..client import RankClient
from ..process_group import collective_timeout
from . import markers, writers
from .identity import digest
from .markers import Marker
from .search import Found
from .store import Store

_LOAD_ERRORS = 2
_MOST_FAILURES = 3
_WRITER_PERIOD = 0.2


@dataclass(frozen=True)
class Choice:
    """What rank 0 tells the others. A rank of version 0.2 knows the first five fields."""

    probe: str | None = None  # a file that rank 0 has just made in the output folder
    path: Verbatim | None = None
    step: int = 0
    world: int = 0
    pending: tuple[str, ...] = ()
    folder: Verbatim | None = None  # where the marker and the state files are
    state: int = 0  # as in Marker
    finished_elsewhere: bool = False  # its loop ended in an earlier job
    refuses_scripts: bool = False  # the script's own choice is a checkpoint that was passed by


@dataclass(frozen=True)
class Wishes:
    scripts_choice: str | None = None  # the checkpoint that the script would start from without us
    obstacle: Callable[[Marker], str | None] = lambda _: None  # why the framework could not load one
    other_folders: bool = True  # whether an earlier start may have had another output folder
    only_requested: bool = False  # a rehearsal resumes from the checkpoint that it asked for


def choose(client: RankClient, store: Store, wishes: Wishes) -> Choice:
    here = _when_no_one_saves(client, store)
    found = store.search.of_this_loop(here, store.output if wishes.other_folders else None)
    store.passed_by = {each.folder for each in found if _why_bad(each) or wishes.obstacle(each.marker)}
    # If so many fail in a row the cause is not in them, and trying each older one would cost a restart.
    failed = itertools.takewhile(lambda each: (each.folder / markers.BAD).exists(), found)
    if gives_up := len(list(failed)) >= _MOST_FAILURES:
        store.passed_by = {each.folder for each in found}
    scripts = wishes.scripts_choice and os.path.abspath(wishes.scripts_choice)
    store.adopt(found, client.world, scripts)
    if wishes.only_requested:
        found = [each for each in found if each.marker.reason == "request"]

    for each in found:
        marker = each.marker
        if not markers.is_intact(each.folder, marker) or not _has_state_files(each):
            if not os.path.isabs(marker.target or ""):  # A stale pointer stays known, to be deleted.
                store.forget(each.folder)
            if each.path.exists() and not _is_written_again(each, found):
                client.say(f"not resuming from {each.path}: it has changed since it was saved")
        elif gives_up and each is found[min(_MOST_FAILURES, len(found)) - 1]:
            _pass_by(client, each, None)
            client.say(f"{_MOST_FAILURES} checkpoints in a row have failed, so no older one is tried")
            break
        elif each.folder in store.passed_by:
            _pass_by(client, each, wishes.obstacle(marker))
        elif scripts and not wishes.only_requested and _scripts_is_later(Path(scripts), each, store, found):
            client.say(f"not resuming from {each.path}: the script chose {scripts}, which was written later")
            return Choice()
        else:
            elsewhere = bool(marker.finished_under) and marker.job != store.search.identity.job
            place = (str(each.path), marker.step, marker.world, marker.pending, str(each.folder))
            return Choice(None, *place, marker.state, elsewhere)
    if not found and not scripts:
        client.send(protocol.Fresh(store.search.identity.loop))
    bad = {str(each.path) for each in found if each.folder in store.passed_by}
    return Choice(refuses_scripts=scripts in bad)


def advice(folder: Path) -> str:
    return f"It is kept; to try it again, delete {folder / markers.BAD}"


def _when_no_one_saves(client: RankClient, store: Store) -> list[Found]:
    """This run's checkpoints in the output folder, once those left half-written have been deleted."""
    claims = writers.claims(store.output, store.search.identity.run)

    def is_saving() -> bool:
        held = [claim for claim in claims if writers.is_held(claim)]
        return bool(held) or any(map(writers.is_growing, store.search.in_folder(store.output, quiet=True)))

    if is_saving():
        # The other ranks wait for this one no longer than the collective timeout.
        seconds = min(protocol.DEFAULT_CHECKPOINT_DRAIN_TIMEOUT, collective_timeout() / 2)
        client.say(f"an earlier pod of this run is still saving; waiting up to {seconds:.0f}s for it")
        if not waiting.until(lambda: not is_saving(), time.monotonic() + seconds, _WRITER_PERIOD):
            client.warn("an earlier pod of this run is still saving, so its checkpoint is left out", True)
            return store.search.in_folder(store.output)
    found = store.search.in_folder(store.output)
    for each in found:
        if not each.marker.whole:
            store.discard(each.folder)
            if not (each.folder.exists() or os.path.isabs(each.marker.target or "")):
                client.say(f"{each.folder} was left half-written, so it has been deleted")
    return found


def _why_bad(found: Found) -> str | None:
    folder = found.folder
    if not found.marker.finite:
        return "its weights are not finite"
    errors = list(folder.glob(f"{markers.LOAD_ERROR}*"))
    if len(errors) >= _LOAD_ERRORS:
        last = markers.read_note(folder, errors[0].name)
        markers.write_note(folder, markers.BAD, f"loading it raised at two starts in a row ({last})")
        if (folder / markers.BAD).exists():
            markers.remove(folder, f"{markers.LOAD_ERROR}*")
    note = markers.read_note(folder, markers.BAD)
    return None if note is None else note or "it failed at an earlier start"


def _pass_by(client: RankClient, found: Found, obstacle: str | None) -> None:
    again = advice(found.folder) if found.marker.finite and not obstacle else "It is kept"
    text = f"not resuming from {found.path}: {obstacle or _why_bad(found)}. {again}"
    client.send(protocol.Incident(protocol.CHECKPOINT_PASSED_BY, codec.printable(text)))


def _has_state_files(found: Found) -> bool:
    ranks = range(found.marker.world if found.marker.state else 0)
    return all(markers.state_file(found.folder, rank).exists() for rank in ranks)


def _is_written_again(old: Found, found: list[Found]) -> bool:
    return any(each.path == old.path and each.marker.serial > old.marker.serial for each in found)


def _scripts_is_later(scripts: Path, ours: Found, store: Store, found: list[Found]) -> bool:
    if any(each.path == scripts and markers.is_intact(each.folder, each.marker) for each in found):
        return False
    # A warm start that each pod downloads anew looks recent. It is the same path, outside the output folder.
    is_new = bool(ours.marker.serial) and ours.marker.warm_start != digest(str(scripts))
    with contextlib.suppress(OSError, ValueError):
        written = max(file.stat().st_mtime_ns for file in markers.files(scripts))
        saved = max(file.stat().st_mtime_ns for file in markers.files(ours.path))
        return written > saved and (is_new or scripts.is_relative_to(store.output))
    return False
