"""Records a few steps for `rehearse`, which compares those after a save with those after a resume."""

import json
import math
import os
from pathlib import Path
from typing import Any

from ... import variables, waiting
from .fingerprint import Fingerprint
from .state import tensors


class Trace:
    REQUEST = "rehearsal"  # the id of the request for its own save

    def __init__(self, folder: str, rank: int, world: int, resumed_step: int | None) -> None:
        self.save_at, self._left = map(int, os.environ.get(variables.TRACE_STEPS, "0,1").split(","))
        self._path = Path(folder, f"{'undisturbed' if resumed_step is None else 'resumed'}-{rank}.jsonl")
        self._world, self._from, self._last = world, resumed_step, resumed_step
        self._samples: list[str] = []

    @staticmethod
    def is_comparing() -> bool:
        steps = os.environ.get(variables.TRACE_STEPS, "0,")
        return variables.TRACE in os.environ and not steps.startswith("0,")

    @property
    def recording(self) -> bool:
        return self._left > 0 and (self._from is not None or not self.save_at)

    def wants_save(self, step: int) -> bool:
        return self._from is None and 0 < self.save_at <= step

    def saved(self, step: int) -> None:
        self._from = self._last = step

    def batch(self, batch: Any) -> None:
        if self.recording:
            self._samples.append(tensors.digest(batch))

    def next_step(self) -> int:
        """For a loop that does not tell us its step."""
        return (self._last or 0) + 1

    def is_new(self, step: int) -> bool:
        return self.recording and step != self._last

    def step(self, found: Fingerprint) -> None:
        norms = {
            table: {name: math.sqrt(each.squares) for name, each in getattr(found, table).items()}
            for table in ("weights", "optimizer")
        }
        samples = tensors.digest(self._samples) if self._samples else None
        self._write({"step": found.step, "samples": samples, "learningRates": found.learning_rates, **norms})
        self._samples, self._last, self._left = [], found.step, self._left - 1
        if not self._left:
            self.end()

    def end(self) -> None:
        """A comparison never returns from here, so that a rehearsal publishes no model."""
        self._left = 0
        self._write({"end": True, "from": self._from, "world": self._world})
        if self.save_at:
            waiting.forever()

    def _write(self, line: dict[str, Any]) -> None:
        with open(self._path, "a") as file:
            file.write(json.dumps(line) + "\n")
