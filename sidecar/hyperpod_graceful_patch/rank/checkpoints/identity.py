"""Tells a training loop from the others that its run may have: several calls, or several scripts."""

import hashlib
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ... import variables
from ...protocol import codec

_VARYING_LEVELS = 3
_STAMP_LENGTH = 8  # A folder's name of this length is taken for a time stamp wherever an argument holds it.


@dataclass(frozen=True)
class Identity:
    run: str
    script: str
    call: int
    command: str
    supervisor: str  # differs at each start of the container
    job: str
    loop: str  # as in records.Checkpoint; unlike `command` it is the same on all ranks
    index: str | None  # as in Marker

    @classmethod
    def of(cls, framework: str, output: Path, earlier: list[Path], world: int = 1) -> "Identity":
        """`earlier` holds the output folders of the loops that this process has already run."""
        script, *words = sys.argv or [""]
        script = codec.printable(f"{framework} {os.path.basename(script)}")
        varying = [output.parts[index] for index in varying_levels(output)]
        words = [_without(varying, word, output) for word in words]
        command = digest(repr((script, words, len(earlier), os.environ.get("RANK"))))
        run = codec.printable(os.environ.get(variables.RUN_ID, ""))
        supervisor = digest(os.environ[variables.RANK_SOCKET])
        common = [word for word in words if not re.match(r"--local[-_]rank", word)]
        loop = digest(repr((script, common, len(earlier))))
        is_alone = world == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(world)
        index = os.environ.get("JOB_COMPLETION_INDEX") if is_alone else None
        index = index or (os.environ.get(variables.TASK) if world == 1 else None)
        job = digest(uid) if (uid := os.environ.get(variables.JOB)) else supervisor
        return cls(run, script, earlier.count(output), command, supervisor, job, loop, index)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


def varying_levels(output: Path) -> list[int]:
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
