"""The marker inside a checkpoint, which says whose it is and that every rank finished it.

Each of our files is written once, and never renamed or appended to, because a volume on S3 allows
no more. What we learn of a checkpoint later goes in a note of its own beside the marker.
"""

import dataclasses
import json
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

from ... import log
from ...protocol import codec, records
from ...protocol.codec import Verbatim
from .identity import digest

PREFIX = "hyperpod-graceful."  # of every file of ours in a checkpoint
NAME = f"{PREFIX}json"
FORMAT = 1

SAVING = f"{PREFIX}saving"  # the marker of a checkpoint that is still being written
NOT_OURS = f"{PREFIX}unmarked"  # cancels SAVING on a volume that lets us delete nothing
FINISHED = f"{PREFIX}finished"  # holds Marker.finished_under
COMPLETED = records.COMPLETED_NOTE  # The supervisor writes it, once the whole job has completed.
BAD = f"{PREFIX}bad"  # holds the reason why the checkpoint is skipped
LOAD_ERROR = f"{PREFIX}load-error-"  # one for each start at which loading raised

_OURS = re.compile(r"[._]?hyperpod-graceful[.-]")
_LARGEST = 64 * 1024


@dataclass(frozen=True)
class Marker:
    """It is stored, so fields are only ever added. A change of meaning needs a new FORMAT."""

    format: int
    run: str
    script: str  # the framework and the script's file name
    call: int  # how many loops of the same process had used this output folder before
    commands: tuple[str, ...]  # digests of the command lines that have trained it
    step: int
    world: int
    whole: bool  # false while it is being written
    reason: str = "periodic"
    files: int = 0
    size: int = 0
    target: Verbatim | None = None  # the checkpoint, where it is not the marker's own folder
    modified: str | None = None  # the target's latest mtime in ns, since the script may write it again
    pending: tuple[str, ...] = ()  # what the step still had to do: "evaluate", "save"
    finished_under: str | None = None  # the supervisor under which its loop reached the last step
    # Version 0.2 wrote none of the fields below.
    serial: int = 0  # counts the loop's saves, which orders them without anyone's clock
    state: int = 0  # the version of the ranks' state files, or 0 if there are none
    finite: bool = True  # whether the weights that train were all finite
    job: str | None = None  # a digest, as are the next three
    output: str | None = None  # the output folder that it was written in, which a copy's is not
    host: str | None = None  # the machine that wrote it
    warm_start: str | None = None  # the path that the script itself had chosen to start from
    # Version 0.3 wrote none of the fields below.
    recipe: Verbatim | None = None  # see recipe.py
    index: str | None = None  # of the pod in its Job, if that pod trains alone


def read(folder: Path) -> Marker | None:
    """None if there is no marker. Raises ValueError if there is one that cannot be used."""
    try:
        marker = _decode(folder / NAME)
    except ValueError:
        if not (folder / SAVING).exists():
            raise
        log.ignored()
        marker = None  # The writer died in the middle of the marker.
    if marker is None:
        return None if (folder / NOT_OURS).exists() else _decode(folder / SAVING)
    return dataclasses.replace(
        _followed(folder, marker), finished_under=read_note(folder, FINISHED) or marker.finished_under
    )


def read_if_valid(folder: Path) -> Marker | None:
    with log.suppress(ValueError):
        return read(folder)
    return None


def write(folder: Path, marker: Marker) -> None:
    """An fsync can wait for all of the checkpoint's data, which is worth it only if the node is to go."""
    text = json.dumps(codec.to_json(marker), indent=1)
    create(folder / (NAME if marker.whole else SAVING), text, sync=marker.whole and marker.reason == "drain")


def read_note(folder: Path, name: str) -> str | None:
    with log.suppress(OSError, ValueError):
        if (folder / name).exists():
            return codec.printable(read_file(folder / name).decode(errors="replace"))
    return None


def write_note(folder: Path, name: str, text: str) -> None:
    """A note counts by its presence, so one that a full disk leaves empty still serves."""
    with log.suppress(OSError), open(folder / name, "wb", opener=open_without_waiting) as file:
        file.write(text.encode(errors="replace"))


def remove(folder: Path, pattern: str) -> None:
    for path in folder.glob(pattern):
        with log.suppress(OSError):
            path.unlink()


def content(folder: Path, marker: Marker) -> Path:
    """The path that the framework resumes from."""
    return folder / marker.target if marker.target else folder


def state_file(folder: Path, rank: int) -> Path:
    return folder / f"{PREFIX}rank-{rank}.state"


def sealed(folder: Path, marker: Marker) -> Marker:
    """The marker for the checkpoint as it is now. Raises OSError if nothing was written."""
    path = content(folder, marker)
    stats = [file.stat() for file in files(path)]
    if not stats:
        raise FileNotFoundError(f"nothing was written to {path}")
    modified = str(max(each.st_mtime_ns for each in stats)) if os.path.isabs(marker.target or "") else None
    size = sum(each.st_size for each in stats)
    return dataclasses.replace(marker, whole=True, files=len(stats), size=size, modified=modified)


def is_intact(folder: Path, marker: Marker) -> bool:
    """Whether all that was written is still there, and has not been written over. Added files do no harm."""
    path = content(folder, marker)
    try:
        stats = [file.stat() for file in files(path)]
        if marker.modified:
            latest = int(marker.modified)
            # For a folder, version 0.2 stored the folder's own mtime.
            if latest not in [each.st_mtime_ns for each in (*stats, path.stat())]:
                return False
            stats = [each for each in stats if each.st_mtime_ns <= latest or not marker.serial]
    except (OSError, ValueError):
        log.ignored()
        return False
    return len(stats) >= max(1, marker.files) and sum(each.st_size for each in stats) >= marker.size


def files(path: Path) -> list[Path]:
    """The framework's own files in a checkpoint, which is a folder or one file."""
    found = path.rglob("*") if path.is_dir() else [path]
    return [file for file in found if not _OURS.match(file.name) and file.is_file()]


def _decode(path: Path) -> Marker | None:
    try:
        text = read_file(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ValueError(error.strerror) from None
    marker = codec.decode(Marker, text)
    if marker.format != FORMAT:
        raise ValueError(f"it has format {marker.format}, and this version reads {FORMAT}")
    return marker


def _followed(folder: Path, marker: Marker) -> Marker:
    """A pointer into an output folder that has been moved or copied since points into the new one."""
    target = Path(marker.target or "")
    if target.is_absolute() and marker.output not in (None, digest(str(output := folder.parents[2]))):
        for old in target.parents:
            if digest(str(old)) == marker.output:  # A copy has other times, so only its size is known.
                return dataclasses.replace(
                    marker, target=str(output / target.relative_to(old)), modified=None
                )
    return marker


def read_file(path: Path, largest: int = _LARGEST) -> bytes:
    """Raises ValueError for what is too large, or is no plain file, such as a FIFO."""
    with open(path, "rb", opener=open_without_waiting) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("it is not a regular file")
        if len(text := file.read(largest + 1)) > largest:
            raise ValueError(f"it is larger than {largest} bytes")
    return text


def open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK, 0o666)


def create(path: Path, text: str, sync: bool = False) -> None:
    """Leaves a whole file or none."""
    path.unlink(missing_ok=True)
    try:
        with open(path, "x") as file:
            file.write(text)
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except OSError:
        with log.suppress(OSError):
            path.unlink()
        raise
