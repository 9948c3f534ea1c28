"""Finds the checkpoints that a training loop may resume from. Only rank 0 looks."""

import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ... import log
from . import folder_names, markers
from .identity import Identity, digest, varying_levels
from .markers import Marker

_SEARCH_SECONDS = 10.0  # for the folders of earlier starts, which may have thousands of neighbours
_MOST_LISTED = 1000
# The names that we and the frameworks give. A folder with any other name is somebody's copy.
_NAME = re.compile(
    r"((previous|incomplete)\d*-)*((checkpoint|step)-(?P<step>\d+)(-\d+)?|points-to-[0-9a-f]+)"
)


@dataclass(frozen=True)
class Found:
    folder: Path
    marker: Marker

    @property
    def path(self) -> Path:
        return markers.content(self.folder, self.marker)


@dataclass(frozen=True)
class Search:
    identity: Identity
    subfolders: tuple[str, ...]  # of an output folder; the checkpoints are their subfolders
    say: Callable[[str], None]

    def in_folder(self, output: Path, quiet: bool = False) -> list[Found]:
        """All that this run has marked there, whole or not."""
        say = (lambda _: None) if quiet else self.say
        found = (each for name in self.subfolders for each in _marked(output / name, say))
        run, index = self.identity.run, self.identity.index
        return [
            each
            for each in found
            if each.marker.run == run and (not index or each.marker.index in (None, index))
        ]

    def of_this_loop(self, here: list[Found], beside: Path | None, any_script: bool = False) -> list[Found]:
        """The whole checkpoints of this very loop, the one written last first.

        If there is none here, it looks in the folders beside that output folder.
        """
        identity = self.identity
        here = [each for each in here if each.marker.whole and each.marker.call == identity.call]
        found = (
            [each for each in here if identity.command in each.marker.commands]
            # The command line may have changed, as for a resize. But a loop that finished under this
            # very supervisor is an earlier stage of the job that shares the folder.
            or [
                each
                for each in here
                if each.marker.script == identity.script and each.marker.finished_under != identity.supervisor
            ]
            or [each for each in here if any_script and not each.marker.finished_under]
            or list(self._of_earlier_starts(beside) if beside else ())
        )
        return sorted(found, key=age, reverse=True)

    def _of_earlier_starts(self, output: Path) -> Iterator[Found]:
        """For a script that makes up a new output folder at each start."""
        deadline, left_alone = time.monotonic() + _SEARCH_SECONDS, []
        for neighbour in sorted(neighbours(output), reverse=True):
            if time.monotonic() > deadline:
                log.debug("the search beside %s has run out of time", output)
                break
            # Skip a sibling folder whose loop finished: it belongs to an earlier stage of the job.
            found = [
                each
                for each in self.in_folder(neighbour, quiet=True)
                if each.marker.whole
                and not each.marker.finished_under
                and self.identity.command in each.marker.commands
                and each.marker.output in (None, digest(str(neighbour)))
            ]
            if not found:
                continue
            same_job = any(each.marker.job == self.identity.job for each in found)
            if same_job or folder_names.is_made_up(output, neighbour, folder_names.Typed.by_user()):
                yield from found
            else:
                left_alone += found
        if left_alone:
            self.say(f"not resuming from {max(left_alone, key=age).path}: the output folder is now {output}")


def neighbours(output: Path) -> list[Path]:
    """The output folders that earlier starts may have had, this one among them."""
    found, varying = [Path()], varying_levels(output)
    for level, name in enumerate(output.parts):
        found = [
            parent / each
            for parent in found
            for each in (_names_beside(parent, name) if level in varying else [name])
        ]
    return found


def _names_beside(parent: Path, name: str) -> set[str]:
    """A folder that many jobs share is read to its end only for a name that is new at each start."""
    names = {name}
    if not os.path.isdir(parent):
        return names
    with log.suppress(OSError), os.scandir(parent) as entries:
        names.update(each.name for each in itertools.islice(entries, _MOST_LISTED))
        if len(names) >= _MOST_LISTED and folder_names.may_be_made_up(name, folder_names.Typed.by_user()):
            names.update(each.name for each in entries if folder_names.are_alike(each.name, name))
    return names


def age(found: Found) -> tuple[int, int, bool]:
    return found.marker.serial, found.marker.step, not found.marker.pending


def _marked(parent: Path, say: Callable[[str], None]) -> Iterator[Found]:
    names = []
    with log.suppress(OSError):
        names = os.listdir(parent) if parent.is_dir() else []
    for name in filter(None, map(_NAME.fullmatch, names)):
        folder = parent / name[0]
        try:
            marker = markers.read(folder)
        except ValueError as error:
            say(f"not resuming from {folder}: its {markers.NAME} cannot be read ({error})")
            continue
        if marker and int(name["step"] or marker.step) == marker.step:
            yield Found(folder, marker)
