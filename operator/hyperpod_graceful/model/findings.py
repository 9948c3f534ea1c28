"""One mistake: where it is, why it matters and what to do."""

import re
from dataclasses import dataclass
from typing import Literal

from hyperpod_graceful.model.fields import Path
from hyperpod_graceful.model.values import quoted

Level = Literal["error", "warning"]

_LINE_LIMIT = 250  # the API server may cut a warning at 256 characters


@dataclass(frozen=True)
class Finding:
    code: str
    level: Level
    path: Path  # keys and indexes, from the top of the job
    cause: str
    fix: str

    def one_line(self) -> str:
        """The finding as an admission warning. The place is left out where it does not fit."""
        line = re.sub(r"[^ -~]", "?", f"{self.code}: {self.cause}. Fix: {self.fix}")
        placed = f"{line} (at {path_text(self.path)})"
        if len(placed) <= _LINE_LIMIT:
            return placed
        return line if len(line) <= _LINE_LIMIT else line[: _LINE_LIMIT - 3] + "..."


def path_text(path: Path) -> str:
    """Such as spec.replicaSpecs[0].template.metadata.annotations["example.com/key"]."""
    return "".join(map(_step_text, path)).removeprefix(".")


def _step_text(step: str | int) -> str:
    if isinstance(step, int):
        return f"[{step}]"
    return f".{step}" if re.fullmatch(r"[A-Za-z0-9_]{1,60}", step) else f"[{quoted(step)}]"
