"""Finds the checkpoints that a training loop may resume from. Only rank 0 looks."""

import contextlib
import glob
import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ... import codec, protocol
from . import markers
from .markers import Marker

_SEARCH_SECONDS = 10.0  # for the folders of earlier starts, which may have thousands of neighbours
_VARYING_LEVELS = 3
_STAMP_LENGTH = 8  # a folder's name this long is taken for a time stamp wherever the command line has it

Found = tuple[Path, Marker]


@dataclass(frozen=True)
class Identity:
    """Tells a training loop from the others that its run may have: several calls, or several scripts."""

    run: str
    script: str
    call: int
    command: str
    agent: str

    @classmethod
    def of(cls, framework: str, output: Path, earlier: list[Path]) -> "Identity":
        """`earlier` holds the output folders of the loops that this process has already run."""
        script, *words = sys.argv or [""]
        script = codec.printable(f"{framework} {os.path.basename(script)}")
        varying = [output.parts[index] for index in _varying_levels(output)]
        words = [_without(varying, word, output) for word in words]
        command = digest(repr((script, words, len(earlier), os.environ.get("RANK"))))
        run = codec.printable(os.environ.get(protocol.RUN_ID, ""))
        return cls(run, script, earlier.count(output), command, digest(os.environ[protocol.RANK_SOCKET]))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


def checkpoints(identity: Identity, output: Path, subfolder: str, say: Callable[[str], None]) -> list[Found]:
    """The loop's own, newest first. Those that it left half-written are set aside."""
    here = [each for each in _marked(output / subfolder, identity.run, say) if each[1].call == identity.call]
    for folder, marker in here:
        if not marker.whole and not folder.name.startswith(markers.INCOMPLETE):
            with contextlib.suppress(OSError):  # it is passed by all the same
                moved = markers.set_aside(folder, markers.INCOMPLETE)
                say(f"{folder} was left half-written; moved it to {moved}")
    here = [(folder, marker) for folder, marker in here if marker.whole]
    found = (
        [(folder, marker) for folder, marker in here if identity.command in marker.commands]
        # The command line may have changed, as for a resize. But what finished under this very agent
        # is an earlier stage of the job that shares the folder.
        or [(f, m) for f, m in here if m.script == identity.script and m.finished_under != identity.agent]
        or list(_of_earlier_starts(identity, output, subfolder))
    )
    return sorted(found, key=lambda each: (each[1].step, not each[1].pending), reverse=True)


def _of_earlier_starts(identity: Identity, output: Path, subfolder: str) -> Iterator[Found]:
    """For a script that picks a new output folder each time. A finished neighbour is an earlier stage."""
    varying = _varying_levels(output)
    pattern = os.path.join(*("*" if i in varying else glob.escape(p) for i, p in enumerate(output.parts)))
    deadline = time.monotonic() + _SEARCH_SECONDS
    for neighbour in sorted(glob.glob(pattern), reverse=True):
        if time.monotonic() > deadline:
            return
        for folder, marker in _marked(Path(neighbour, subfolder), identity.run, lambda _: None):
            if marker.whole and identity.command in marker.commands and not marker.finished_under:
                yield folder, marker


def _marked(parent: Path, run: str, say: Callable[[str], None]) -> Iterator[Found]:
    for name in glob.glob(os.path.join(glob.escape(str(parent)), "*", markers.NAME)):
        folder = Path(name).parent
        try:
            marker = markers.read(folder)
        except ValueError as error:
            say(f"not resuming from {folder}: its {markers.NAME} cannot be read ({error})")
            continue
        if marker and marker.run == run:
            yield folder, marker


def _varying_levels(output: Path) -> list[int]:
    """The parts of the path that may differ between starts: the last, and those near it with a digit."""
    last = len(output.parts) - 1
    near = range(max(2, last + 1 - _VARYING_LEVELS), last + 1)
    return [index for index in near if index == last or re.search(r"\d", output.parts[index])]


def _without(varying: list[str], word: str, output: Path) -> str:
    option, equals, value = word.rpartition("=")
    if value and Path(os.path.abspath(value)) == output:
        return f"{option}{equals}*"
    for name in varying:
        if len(name) >= _STAMP_LENGTH and re.search(r"\d", name):
            word = word.replace(name, "*")
    return word
