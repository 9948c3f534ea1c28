"""The marker inside a checkpoint, which says whose it is and that every rank finished it."""

import contextlib
import dataclasses
import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path

from ... import codec

NAME = "hyperpod-graceful.json"
FORMAT = 1
# Prefixes for the names of folders that are set aside.
INCOMPLETE, PREVIOUS = "incomplete", "previous"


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
    target: str | None = None  # the checkpoint, where it is not the marker's own folder
    modified: str | None = None  # the target's mtime in nanoseconds, since the script may write it again
    pending: tuple[str, ...] = ()  # what the step still had to do: "evaluate", "save"
    finished_under: str | None = None  # the agent under which its loop reached the last step


def read(folder: Path) -> Marker | None:
    """None if there is no marker. Raises ValueError if there is one that cannot be used."""
    try:
        marker = codec.decode(Marker, (folder / NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ValueError(error.strerror) from None
    if marker.format != FORMAT:
        raise ValueError(f"it has format {marker.format}, and this version reads {FORMAT}")
    return marker


def read_if_valid(folder: Path) -> Marker | None:
    with contextlib.suppress(ValueError):
        return read(folder)
    return None


def write(folder: Path, marker: Marker) -> None:
    partial = folder / f".{NAME}.partial"
    with open(partial, "w") as file:
        json.dump(codec.to_json(marker), file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / NAME)


def content(folder: Path, marker: Marker) -> Path:
    """The path that the framework resumes from."""
    return folder / marker.target if marker.target else folder


def sealed(folder: Path, marker: Marker) -> Marker:
    """The marker for the checkpoint as it is now. Raises OSError if nothing was written."""
    path = content(folder, marker)
    sizes = _sizes(path)
    if not sizes:
        raise FileNotFoundError(f"nothing was written to {path}")
    modified = str(path.stat().st_mtime_ns) if os.path.isabs(marker.target or "") else None
    return dataclasses.replace(marker, whole=True, files=len(sizes), size=sum(sizes), modified=modified)


def is_intact(folder: Path, marker: Marker) -> bool:
    """Whether all that was written is still there. A deletion can be cut short, too."""
    try:
        now = sealed(folder, marker)
    except OSError:
        return False
    return now.files >= marker.files and now.size >= marker.size and now.modified == marker.modified


def set_aside(folder: Path, prefix: str) -> Path:
    """Renames it, so that a search for `checkpoint-*` passes it by."""
    names = (f"{prefix}{number or ''}-{folder.name}" for number in itertools.count())
    return folder.rename(next(path for path in map(folder.with_name, names) if not path.exists()))


def _sizes(path: Path) -> list[int]:
    files = path.rglob("*") if path.is_dir() else [path]
    return [file.stat().st_size for file in files if file.is_file() and NAME not in file.name]
