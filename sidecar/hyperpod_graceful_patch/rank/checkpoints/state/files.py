"""A rank's state file. It is loaded without running any code from it."""

import errno
import os
from pathlib import Path
from typing import Any

from .... import log
from .. import markers
from .tensors import torch

VERSION = 1


def write(folder: Path, rank: int, stored: dict[str, Any]) -> None:
    save(markers.state_file(folder, rank), {"version": VERSION, **stored})


def read(folder: Path, rank: int) -> dict[str, Any]:
    return load(markers.state_file(folder, rank), VERSION)


def save(path: Path, stored: dict[str, Any]) -> None:
    with open(path, "wb") as file:
        try:
            torch().save(stored, file)
        except RuntimeError as error:  # torch hides the OSError of a full disk behind one of its own.
            raise error.__context__ or error from None


def load(file: Path, version: int) -> dict[str, Any]:
    path = os.fspath(file)
    try:
        # Mapped, so that tensors are read straight into the model.
        stored: dict[str, Any] = torch().load(path, "cpu", weights_only=True, mmap=True)
    except RuntimeError as error:
        if os.strerror(errno.ENODEV) not in str(error):  # Some FUSE volumes cannot map a file.
            raise
        log.ignored()
        stored = torch().load(path, "cpu", weights_only=True)
    if stored["version"] != version:
        raise ValueError(f"{path} has version {stored['version']}, and this version reads {version}")
    return stored
