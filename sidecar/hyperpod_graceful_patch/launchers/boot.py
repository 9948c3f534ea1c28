"""Runs at the start of every Python below the parent. It loads the rest only in a launcher."""

from __future__ import annotations

import os

from ..imports import AfterImport
from . import BY_IMPORT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def start() -> None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:  # A launcher within a worker is a part of that worker.
        AfterImport(dict.fromkeys(BY_IMPORT, _install_hooks)).install()


def _install_hooks(module: Any) -> None:
    __import__(f"{__package__}.{BY_IMPORT[module.__name__]}.hooks", fromlist=["install"]).install(module)
