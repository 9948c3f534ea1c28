"""Rank 0's choice of the checkpoint to resume from, and the checkpoints that it skips on the way."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ... import log, variables, waiting
from ...protocol import codec, rank_link, records
from ...protocol.codec import Verbatim
from ..client import RankClient
from ..process_group import collective_timeout
from . import markers, save_lock
from .identity import digest
from .markers import Marker
from .recipe import Change, Recipe
from .search import Found, age
from .store import Store
from .trial import Plan

_LOAD_ERRORS = 2
_MOST_FAILURES = 3
_WRITER_PERIOD = 0.2


@dataclass(frozen=True)
class Choice:
    """What rank 0 tells the others."""

    probe: str | None = None  # a file that rank 0 has just made in the output folder
    path: Verbatim | None = None
    step: int = 0
    world: int = 0
    pending: tuple[str, ...] = ()
    folder: Verbatim | None = None  # where the marker and the state files are
    state: int = 0  # as in Marker
    serial: int = 0  # as in Marker
    scripts: Literal["none", "this", "older"] = "none"  # which checkpoint the script asked for itself
    is_other_command: bool = False
    skips_all: bool = False  # The run has checkpoints, and none of them is resumed.


@dataclass(frozen=True)
class SearchOptions:
    scripts_choice: str | None = None  # the checkpoint that the script would start from without us
    obstacle: Callable[[Marker], str | None] = lambda _: None  # why the framework could not load one
    other_folders: bool = True  # whether an earlier start may have had another output folder
    set_up_from: str | None = None  # the checkpoint that the script has found, which may be one of ours
    any_script: bool = False  # whether the script may have been renamed since
    only_requested: bool = False  # a rehearsal resumes from the checkpoint that it asked for
    plan: Plan | None = None  # if the ranks have been restarted


def choose(client: RankClient, store: Store, options: SearchOptions) -> Choice:
    here = _when_no_one_saves(client, store)
    beside = store.output if options.other_folders else None
    found = store.search.of_this_loop(here, beside, options.any_script)
    log.debug("%d of this run's %d checkpoints in %s are this loop's", len(found), len(here), store.output)
    scripts, plan = options.scripts_choice and Path(os.path.abspath(options.scripts_choice)), options.plan
    serial, is_fresh = max((each.marker.serial for each in here + found), default=0), not (found or scripts)
    of_run, found = found, _same_training(client, store, found, options)
    if plan:  # A start that was given up may have saved before its verdict, and those saves are not trusted.
        doubtful = {each.path for each in found if age(each)[:2] > (plan.serial, plan.step)}
        found = [each for each in found if age(each)[:2] <= (plan.serial, plan.step)]
        scripts = _scripts_newest(found) if scripts in doubtful else scripts
    if plan and plan.mode == "bad" and found:
        markers.write_note(found[0].folder, markers.BAD, f"it failed its check: {plan.why}")
    store.skipped = {each.folder for each in found if _why_bad(each) or options.obstacle(each.marker)}
    # When several checkpoints fail in a row the cause lies elsewhere, and each further try costs a restart.
    failed = itertools.takewhile(lambda each: (each.folder / markers.BAD).exists(), found)
    if gives_up := len(list(failed)) >= _MOST_FAILURES:
        store.skipped = {each.folder for each in found}
    store.adopt(found, client.world, str(scripts) if scripts else None, serial)
    if options.only_requested:
        found, scripts = [each for each in found if each.marker.reason in ("request", "failure")], None
    elif plan and plan.mode == "scripts" and scripts:
        text = f"step {plan.step} does not resume exactly ({plan.why}), so the script's {scripts} is resumed"
        report_skipped(client, text)
        found = [each for each in found if each.path == scripts]

    for each in found:
        marker = each.marker
        if not markers.is_intact(each.folder, marker) or not _has_state_files(each):
            log.debug("skipping %s, which has lost files or was written over", each.path)
            if not os.path.isabs(marker.target or ""):  # A stale pointer stays known, so that it is pruned.
                store.forget(each.folder)
            if each.path.exists() and not _is_written_again(each, found):
                client.say(f"not resuming from {each.path}: it has changed since it was saved")
        elif each.path == scripts and not options.obstacle(marker):  # The script's choice is never refused.
            return _choice(each, store, "this")
        elif gives_up and each is found[min(_MOST_FAILURES, len(found)) - 1]:
            _skip(client, each, None)
            client.say(f"{_MOST_FAILURES} checkpoints in a row have failed, so no older one is tried")
            break
        elif each.folder in store.skipped:
            _skip(client, each, options.obstacle(marker))
        elif scripts and _scripts_is_later(scripts, each, store, found):
            client.say(f"not resuming from {each.path}: the script chose {scripts}, which was written later")
            return Choice()
        else:
            return _choice(each, store, "older" if scripts else "none")
    if is_fresh:
        client.send(rank_link.Fresh(store.search.identity.loop))
    return Choice(skips_all=bool(of_run))


def why_other_training(store: Store, marker: Marker, world: int, follows_checkpoint: bool) -> str | None:
    saved, same_job = Recipe.load(marker.recipe), marker.job == store.search.identity.job
    change = Change(same_job, marker.world != world, follows_checkpoint)
    return store.recipe.difference(saved, change) if store.recipe and saved else None


def _same_training(
    client: RankClient, store: Store, found: list[Found], options: SearchOptions
) -> list[Found]:
    """Leaves out the checkpoints of other training, and names the newest of them."""
    if store.recipe is None:
        return found
    # A marker of release 0.3.0 has no recipe and gets no note of completion, so there finishing counts.
    noted = (
        each.marker for each in found if not each.marker.recipe or (each.folder / markers.COMPLETED).exists()
    )
    completed = {each.finished_under for each in noted if each.job != store.search.identity.job} - {None}
    plan, scripts = options.plan, Path(os.path.abspath(options.scripts_choice or os.devnull))
    set_up_from = Path(os.path.abspath(options.set_up_from or scripts))
    follows_checkpoint = any(each.path == set_up_from for each in found)

    def why(each: Found) -> str | None:
        if each.marker.finished_under in completed:
            return "that run has completed"
        if each.marker.finished_under and _is_other_command(store, each.marker):
            return "that run had reached its last step, and the command has changed"
        if plan and plan.mode == "other":
            return plan.why
        return why_other_training(store, each.marker, client.world, follows_checkpoint)

    reasons = [why(each) for each in found]
    log.debug("why each checkpoint, the newest first, is other training: %s", reasons)
    if reasons and reasons[0]:
        newest = found[0].path
        how = (
            "The script has asked for it itself"
            if newest == scripts
            else "To go on from it, have the script resume from that path"
        )
        client.say(f"this is other training, since {reasons[0]}, so we leave {newest} alone. {how}")
    return [each for each, reason in zip(found, reasons, strict=True) if not reason]


def _choice(found: Found, store: Store, scripts: Literal["none", "this", "older"]) -> Choice:
    marker = found.marker
    facts = {name: getattr(marker, name) for name in ("step", "world", "pending", "state", "serial")}
    facts |= {"scripts": scripts, "is_other_command": _is_other_command(store, marker)}
    return Choice(path=str(found.path), folder=str(found.folder), **facts)


def _is_other_command(store: Store, marker: Marker) -> bool:
    saved = Recipe.load(marker.recipe)
    return bool(saved and store.recipe and saved.command != store.recipe.command)


def report_skipped(client: RankClient, text: str) -> None:
    log.debug("%s", text)
    client.send(records.Incident(records.CHECKPOINT_PASSED_BY, codec.printable(text)))


def advice(folder: Path) -> str:
    return f"It is kept; to try it again, delete {folder / markers.BAD}"


def _when_no_one_saves(client: RankClient, store: Store) -> list[Found]:
    """This run's checkpoints in the output folder, once those left half-written have been deleted."""
    locks = save_lock.files(store.output, store.search.identity.run)

    def is_saving() -> bool:
        held = [lock for lock in locks if save_lock.is_held(lock)]
        return bool(held) or any(map(save_lock.is_growing, store.search.in_folder(store.output, quiet=True)))

    if is_saving():
        # The other ranks wait for this one no longer than the collective timeout.
        seconds = min(variables.DEFAULT_CHECKPOINT_DRAIN_TIMEOUT, collective_timeout() / 2)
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


def _skip(client: RankClient, found: Found, obstacle: str | None) -> None:
    again = advice(found.folder) if found.marker.finite and not obstacle else "It is kept"
    report_skipped(client, f"not resuming from {found.path}: {obstacle or _why_bad(found)}. {again}")


def _has_state_files(found: Found) -> bool:
    ranks = range(found.marker.world if found.marker.state else 0)
    return all(markers.state_file(found.folder, rank).is_file() for rank in ranks)


def _is_written_again(old: Found, found: list[Found]) -> bool:
    return any(each.path == old.path and each.marker.serial > old.marker.serial for each in found)


def _scripts_newest(found: list[Found]) -> Path | None:
    own = (each for each in found if each.marker.reason == "periodic")
    return next((each.path for each in own if markers.is_intact(each.folder, each.marker)), None)


def _scripts_is_later(scripts: Path, ours: Found, store: Store, found: list[Found]) -> bool:
    if any(each.path == scripts and markers.is_intact(each.folder, each.marker) for each in found):
        return False
    # A warm start that each pod downloads anew looks recent, so the same path outside the output folder
    # does not count as later.
    is_new = bool(ours.marker.serial) and ours.marker.warm_start != digest(str(scripts))
    with log.suppress(OSError, ValueError):
        written = max(file.stat().st_mtime_ns for file in markers.files(scripts))
        saved = max(file.stat().st_mtime_ns for file in markers.files(ours.path))
        return written > saved and (is_new or scripts.is_relative_to(store.output))
    return False
