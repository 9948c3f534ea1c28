"""One training loop's checkpoints on disk. Only rank 0 has a Store, so only it chooses and marks."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import markers, search
from .markers import Marker

_MOST_COMMANDS = 16


@dataclass(frozen=True)
class Save:
    """A checkpoint that is about to be written."""

    folder: Path  # where its marker goes
    step: int
    reason: str  # as in protocol.Checkpoint
    target: str | None = None  # as in Marker; an absolute one belongs to the script
    pending: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return self.folder / self.target if self.target else self.folder

    @property
    def scheduled(self) -> bool:
        """Whether the script would have saved without us."""
        return self.reason == "periodic"


class Store:
    def __init__(self, identity: search.Identity, world: int, say: Callable[[str], None]) -> None:
        self._identity, self._world, self._say = identity, world, say
        self._commands: tuple[str, ...] = (identity.command,)
        self._replaced: Path | None = None
        self.own: list[Path] = []  # the folders of this loop's whole checkpoints, oldest first

    def newest(self, output: Path, subfolder: str) -> search.Found | None:
        found = search.checkpoints(self._identity, output, subfolder, self._say)
        self.own = [folder for folder, _ in reversed(found)]
        for folder, marker in found:
            if markers.is_intact(folder, marker):
                earlier = [each for each in marker.commands if each != self._identity.command]
                self._commands = (*earlier, self._identity.command)[-_MOST_COMMANDS:]
                return folder, marker
            self._say(
                f"not resuming from {markers.content(folder, marker)}: it has changed since it was saved"
            )
        return None

    def begin(self, save: Save) -> None:
        """Marks the folder as half-written, after moving away whatever must not be written over."""
        self._replaced = None
        if save.folder in self.own and save.folder.exists():
            self._replaced = markers.set_aside(save.folder, markers.PREVIOUS)
            self.own[self.own.index(save.folder)] = self._replaced
        elif save.folder.exists() and (not save.scheduled or self.is_another_loops(save.folder)):
            moved = markers.set_aside(save.folder, markers.PREVIOUS)
            self._say(f"{save.folder} was in the way; moved it to {moved}")
        save.folder.mkdir(parents=True, exist_ok=True)
        markers.write(save.folder, self._marker(save))

    def commit(self, save: Save) -> None:
        markers.write(save.folder, markers.sealed(save.folder, self._marker(save)))
        if self._replaced:
            self.delete(self._replaced)
            self._replaced = None
        self.own = [*(folder for folder in self.own if folder != save.folder), save.folder]

    def abandon(self, save: Save) -> None:
        """After a save that failed."""
        with contextlib.suppress(OSError):
            markers.set_aside(save.folder, markers.INCOMPLETE)

    def unmark(self, save: Save) -> None:
        """Leaves the folder to the script, whose save goes ahead although the ranks cannot vouch for it."""
        with contextlib.suppress(OSError):
            (save.folder / markers.NAME).unlink()
            save.folder.rmdir()

    def delete(self, folder: Path) -> None:
        self.own.remove(folder)
        shutil.rmtree(folder, ignore_errors=True)

    def is_another_loops(self, folder: Path) -> bool:
        """Whether a later loop of this run needs it, once this one has been run again."""
        marker = markers.read_if_valid(folder)
        if not marker or folder in self.own:
            return False
        return marker.run == self._identity.run and marker.whole and not marker.finished_under

    def finish(self) -> None:
        for folder in self.own:
            if marker := markers.read_if_valid(folder):
                with contextlib.suppress(OSError):
                    markers.write(folder, dataclasses.replace(marker, finished_under=self._identity.agent))

    def _marker(self, save: Save) -> Marker:
        identity = self._identity
        return Marker(
            *(markers.FORMAT, identity.run, identity.script, identity.call, self._commands),
            step=save.step,
            world=self._world,
            whole=False,
            reason=save.reason,
            target=save.target,
            pending=save.pending,
        )
