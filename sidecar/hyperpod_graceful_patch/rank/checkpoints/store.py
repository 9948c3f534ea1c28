"""One training loop's checkpoints on disk. Only rank 0 has a Store, so only it marks and deletes."""

import collections
import dataclasses
import errno
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from ... import log
from . import markers, save_lock
from .identity import Identity, digest
from .markers import Marker
from .recipe import Recipe
from .search import Found, Search

_MOST_COMMANDS = 16
_POINTERS_CHECKED = 4  # at each save, so that the 500th save costs no more than the first
_ROOM = 1.1  # A checkpoint may be a little larger than the one before it.


@dataclass(frozen=True)
class Save:
    """A checkpoint that is about to be written."""

    folder: Path  # where its marker and the ranks' state files go
    step: int
    reason: str  # as in records.Checkpoint
    target: str | None = None  # as in Marker; an absolute one belongs to the script
    pending: tuple[str, ...] = ()
    state: int = 0  # as in Marker

    @property
    def path(self) -> Path:
        return self.folder / self.target if self.target else self.folder

    @property
    def scheduled(self) -> bool:
        """Whether the script would have saved without us."""
        return self.reason == "periodic"

    @property
    def is_pointer(self) -> bool:
        return os.path.isabs(self.target or "")

    def moved_to(self, folder: Path) -> "Save":
        return dataclasses.replace(self, folder=folder, target=self.target or self.folder.name)


class Store:
    def __init__(
        self, identity: Identity, output: Path, subfolders: tuple[str, ...], say: Callable[[str], None]
    ) -> None:
        """The last of `subfolders` is ours alone, and takes a save whose usual place is occupied."""
        self.search, self.output = Search(identity, subfolders, say), output
        self.save_lock = save_lock.SaveLock(output, identity.run)
        self.own: dict[Path, Marker] = {}  # the checkpoints that this loop can resume from, oldest first
        self.skipped: set[Path] = set()  # checkpoints that were not resumed, and are never deleted
        self.recipe: Recipe | None = None  # A loop of the script's own has none, as we cannot read it.
        self.finite = True  # of the weights in the save under way
        self.private, self._say = output / subfolders[-1], say
        self.template = Marker(
            *(markers.FORMAT, identity.run, identity.script, identity.call, (identity.command,)),
            step=0,
            world=1,
            whole=False,
            job=identity.job,
            output=digest(str(output)),
            host=save_lock.this_host(),
            index=identity.index,
        )
        self._begun: dict[Path, Marker] = {}
        self._unscheduled: dict[Path, None] = {}
        self._pointers: collections.deque[Path] = collections.deque()
        self._lock = threading.RLock()  # A save that a rank finishes late is marked on another thread.

    def adopt(self, found: list[Found], world: int, warm_start: str | None, serial: int = 0) -> None:
        """`found` is what earlier starts of this training saved, the one written last first."""
        (command,), template = self.template.commands[-1:], self.template
        earlier = [each for each in found[0].marker.commands if each != command] if found else []
        self.template = dataclasses.replace(
            template,
            commands=(*earlier, command)[-_MOST_COMMANDS:],
            serial=max(serial, found[0].marker.serial if found else 0),
            world=world,
            warm_start=warm_start and digest(warm_start),
        )
        for each in reversed(found):
            if each.folder not in self.skipped:
                self._remember(each.folder, each.marker)

    def begin(self, save: Save) -> Save:
        """Marks the folder as half-written. Returns the save, moved if its folder was occupied."""
        with self._lock:
            self.save_lock.take()
            if not save.is_pointer:
                self.make_room(for_script=save.scheduled)
            if save.reason == "timer" and not save.is_pointer and self.own:
                self._leave_room(2)
            # The script will save this step too, and our folder must then be renamed out of its way.
            would_block = "save" in save.pending and save.target is None and not _can_rename(self.output)
            if would_block or (save.folder.exists() and (save.is_pointer or not save.scheduled)):
                names = (f"step-{save.step}{f'-{number}' if number else ''}" for number in itertools.count())
                save = save.moved_to(next(p for p in map(self.private.joinpath, names) if not p.exists()))
            elif save.folder.exists():
                self._clear_for_script(save.folder)
            self.template = dataclasses.replace(self.template, serial=self.template.serial + 1)
            facts = {name: getattr(save, name) for name in ("step", "reason", "target", "pending", "state")}
            facts["recipe"] = self.recipe and self.recipe.stored()
            self._begun[save.folder] = marker = dataclasses.replace(self.template, **facts)
            try:
                save.folder.mkdir(parents=True, exist_ok=True)
                markers.write(save.folder, marker)
            except OSError:
                self.unmark(save)
                raise
            return save

    def commit(self, save: Save) -> None:
        with self._lock:
            marker = self._begun[save.folder]
            if markers.read_if_valid(save.folder) != marker:
                del self._begun[
                    save.folder
                ]  # The folder is the other process's now, so we must not unmark it.
                raise FileExistsError(f"another process has written to {save.folder} meanwhile")
            marker = dataclasses.replace(markers.sealed(save.folder, marker), finite=self.finite)
            try:
                if save.reason == "timer" and not save.is_pointer:
                    self._leave_room(1, marker.size)
            except OSError:
                self.abandon(save)
                raise
            markers.write(save.folder, marker)
            markers.remove(save.folder, markers.SAVING)
            del self._begun[save.folder]
            if marker.finite:
                self._remember(save.folder, marker)

    def reseal(self, folder: Path) -> None:
        """Follows the script's callbacks, which may have removed files from the checkpoint."""
        marker = self.own.get(folder)
        if marker and not markers.is_intact(folder, marker):
            self.own[folder] = markers.sealed(folder, marker)
            markers.write(folder, self.own[folder])

    def abandon(self, save: Save) -> None:
        """After a save that failed. What it wrote would only fill the disk."""
        if self._begun.pop(save.folder, None):
            self.discard(save.folder)

    def unmark(self, save: Save) -> None:
        """Leaves the folder to the script, whose save goes ahead although the ranks cannot vouch for it."""
        if self._begun.pop(save.folder, None):
            markers.remove(save.folder, f"{markers.PREFIX}*")
            if (save.folder / markers.SAVING).exists():
                markers.write_note(save.folder, markers.NOT_OURS, "")
            _remove_if_empty(save.folder)

    def discard(self, folder: Path) -> None:
        """Deletes a half-written checkpoint. Its marker goes last, so that a later start can go on."""
        with log.suppress(OSError):
            for path in folder.iterdir():
                if path.name not in (markers.SAVING, markers.NAME):
                    _delete(path)
            shutil.rmtree(folder)

    def prune(self, newest: Save, reasons: Collection[str]) -> None:
        """Deletes our own older checkpoints that were saved for these reasons, and stale pointers."""
        with self._lock:
            if newest.folder not in self.own:
                return
            if "timer" in reasons:  # The survivors' checkpoint, too, serves only until the next.
                reasons = {*reasons, "failure"}
            older = [each for each in self._unscheduled if each != newest.folder]
            # A checkpoint from the middle of an evaluation is needed only until the next save.
            if spare := [
                each for each in older if self.own[each].reason in reasons or self.own[each].pending
            ]:
                sync(newest.path, newest.folder)
                for folder in spare:
                    self._delete(folder)
            for _ in range(min(_POINTERS_CHECKED, len(self._pointers))):
                folder = self._pointers.popleft()
                if folder in self.own and not markers.is_intact(folder, self.own[folder]):
                    self._delete(folder)
                elif folder in self.own:
                    self._pointers.append(folder)

    def make_room(self, for_script: bool) -> None:
        """A checkpoint that the script did not ask for must not be what fills the disk."""
        with self._lock, log.suppress(OSError):
            while len(self.own) > (not for_script) and self._unscheduled:
                if shutil.disk_usage(self.output).free >= _ROOM * self._latest_size():
                    return
                self.give_up_room(1)

    def give_up_room(self, most: int | None = None) -> bool:
        """Deletes the oldest of those checkpoints, or all. Returns whether there were any."""
        with self._lock:
            folders = list(self._unscheduled)[:most]
            for folder in folders:
                self._say(f"the disk is nearly full, so {folder} is deleted to make room for a save")
                self._delete(folder)
        return bool(folders)

    def forget(self, folder: Path) -> None:
        """The folder is gone, as after the script's own limit has deleted it."""
        self.own.pop(folder, None)
        self._unscheduled.pop(folder, None)

    def is_needed_elsewhere(self, folder: Path) -> bool:
        """Whether it was skipped as bad, or a later loop of this run needs it once this one has run again."""
        marker = None if folder in self.own else markers.read_if_valid(folder)
        mine = marker is not None and marker.whole and marker.run == self.template.run
        return folder in self.skipped or bool(mine and marker and marker.finite and not marker.finished_under)

    def finish(self) -> list[str]:
        """Returns the folders that the supervisor is to mark as completed, once the whole job is."""
        self.make_room(for_script=True)  # The script has yet to save its result.
        for folder in list(self.own):
            markers.write_note(folder, markers.FINISHED, self.search.identity.supervisor)
        # Without a recipe no later start is told apart as other training, so the mark would mean nothing.
        return [str(folder) for folder in self.own if self.recipe]

    def _leave_room(self, checkpoints: int, size: int | None = None) -> None:
        """A timed checkpoint replaces the last one, and must leave room for a save of the script's."""
        replaced = sum(self.own[each].size for each in self._unscheduled if self.own[each].reason == "timer")
        needed = checkpoints * _ROOM * (size or self._latest_size())
        if shutil.disk_usage(self.output).free + replaced < needed:
            raise OSError(errno.ENOSPC, "it would take the room that the script's own next save needs")

    def _latest_size(self) -> int:
        return self.own[next(reversed(self.own))].size

    def _remember(self, folder: Path, marker: Marker) -> None:
        self.forget(folder)
        self.own[folder] = marker
        if os.path.isabs(marker.target or ""):
            self._pointers.append(folder)
        elif marker.reason != "periodic" and marker.output in (None, digest(str(self._output_of(folder)))):
            self._unscheduled[folder] = None

    def _output_of(self, folder: Path) -> Path:
        private = folder.parent.parts[-2:] == self.private.parts[-2:]
        return folder.parents[2 if private else 0]

    def _clear_for_script(self, folder: Path) -> None:
        """The script writes over whatever is there, as it does without us, unless this run needs that."""
        if folder in self.own or self.is_needed_elsewhere(folder):
            names = (f"previous{number or ''}-{folder.name}" for number in itertools.count())
            moved = folder.rename(next(path for path in map(folder.with_name, names) if not path.exists()))
            if marker := self.own.get(folder):  # The old checkpoint serves until the new one is whole.
                self.forget(folder)
                self.own[moved] = dataclasses.replace(marker, reason="replaced")
                self._unscheduled[moved] = None
            else:
                self._say(f"{folder} was in the way; moved it to {moved}")
        else:
            markers.remove(folder, f"{markers.PREFIX}*")

    def _delete(self, folder: Path) -> None:
        """Deletes the checkpoint and our files. Anything else that is in the folder stays."""
        marker = self.own[folder]
        log.debug("deleting our checkpoint %s", folder)
        self.forget(folder)
        with log.suppress(OSError):
            if not os.path.isabs(marker.target or ""):
                _delete(markers.content(folder, marker))
            markers.remove(folder, f"{markers.PREFIX}*")
            _remove_if_empty(folder, self.private, self.private.parent)


def sync(*paths: Path) -> None:
    """Puts a checkpoint's data on the disk, which must come before an older checkpoint is deleted."""
    for path in dict.fromkeys(file for each in paths for file in [each, *each.rglob("*")]):
        with log.suppress(OSError):
            descriptor = markers.open_without_waiting(str(path), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _can_rename(output: Path) -> bool:
    probe = output / f".hyperpod-graceful-{os.urandom(4).hex()}"
    try:
        probe.mkdir()
        probe = probe.rename(f"{probe}-renamed")
    except OSError:
        log.ignored()
        return False
    finally:
        _remove_if_empty(probe)
    return True


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        try:
            folder.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                log.ignored()


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
