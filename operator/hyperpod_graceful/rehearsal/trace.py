"""What the ranks record of their steps, when `HYPERPOD_GRACEFUL_TRACE` names a folder."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hyperpod_graceful_patch import variables

UNDISTURBED, RESUMED = "undisturbed", "resumed"  # how the names of the files begin
_STEP_KEYS = ("step", "samples", "learningRates", "weights", "optimizer", "checksum")


@dataclass(frozen=True)
class Step:
    number: int
    samples: str | None  # a digest, if the rank could make one
    learning_rates: list[float]
    weights: dict[str, float]  # the norm of each tensor, or of the rank's shard of it
    optimizer: dict[str, float]
    checksum: str | None = None  # of every byte of both


@dataclass(frozen=True)
class Saved:
    """All that a rank would save at its end: each tensor's norm, and each number of its state."""

    values: dict[str, float]
    checksum: str


@dataclass
class Run:
    """What the ranks of one start have recorded so far."""

    steps: dict[int, list[Step]] = field(default_factory=dict)  # by rank
    starts_from: int | None = None  # the step that was saved or resumed; it is known at the end
    complete: bool = False  # every rank has recorded all that it will
    saved: dict[int, Saved] = field(default_factory=dict)
    ended: set[int] = field(default_factory=set)  # the ranks that will record no more

    @property
    def first_step(self) -> int | None:
        return min((steps[0].number for steps in self.steps.values() if steps), default=None)


class Trace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def variables(self, save_at: int, steps: int, killed: int | None = None) -> dict[str, str]:
        """With `save_at` 0 the ranks only record. Otherwise they save there, record, and then stand still.

        With `killed`, that rank dies once it has recorded, and the others train on.
        """
        found = {variables.TRACE: str(self._folder), variables.TRACE_STEPS: f"{save_at},{steps}"}
        return found if killed is None else {**found, variables.TRACE_KILL: str(killed)}

    def read(self, kind: str) -> Run:
        run, ends = Run(), []
        for file in self._folder.glob(f"{kind}-*.jsonl"):
            # What follows the last line break is still being written.
            lines = [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]]
            rank = int(file.stem.removeprefix(f"{kind}-"))
            run.steps[rank] = [Step(*(line[key] for key in _STEP_KEYS)) for line in lines if "step" in line]
            if lines and "saved" in lines[-1]:
                run.saved[rank] = Saved(lines[-1]["saved"], lines[-1]["checksum"])
            if end := next((line for line in lines if line.get("end")), None):
                ends.append(end)
                run.ended.add(rank)
        if ends:
            run.starts_from = ends[0]["from"]
            run.complete = len(ends) == ends[0].get("world", len(run.steps))
        return run

    def has_step(self) -> bool:
        return any(self.read(kind).first_step is not None for kind in (UNDISTURBED, RESUMED))

    def clear(self) -> None:
        for file in self._folder.iterdir():
            shutil.rmtree(file) if file.is_dir() else file.unlink()


@contextlib.contextmanager
def temporary_trace() -> Iterator[Trace]:
    with tempfile.TemporaryDirectory() as folder:
        yield Trace(Path(folder))
