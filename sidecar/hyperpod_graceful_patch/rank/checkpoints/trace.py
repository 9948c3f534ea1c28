"""Records a few steps for `rehearse`, which compares those after a save with those after a resume."""

import json
import math
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import variables, waiting
from .state import clocks, norms, tensors
from .state.tensors import torch


class Trace:
    REQUEST = "rehearsal"  # the id of the request for its own save

    def __init__(
        self, folder: str, rank: int, world: int, resumed_step: int | None, final: Callable[[Path], Any]
    ) -> None:
        """`final` gives all that the run would save now. It may write to the folder that it gets."""
        self.save_at, self._left = map(int, os.environ.get(variables.TRACE_STEPS, "0,1").split(","))
        self._path = Path(folder, f"{'undisturbed' if resumed_step is None else 'resumed'}-{rank}.jsonl")
        self._world, self._from, self._last, self._final = world, resumed_step, resumed_step, final
        self._samples: list[str] = []
        self._killed, self._rank = os.environ.get(variables.TRACE_KILL), rank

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

    def step(self, step: int, rates: list[float], weights: dict[str, Any], optimizer: dict[str, Any]) -> None:
        line: dict[str, Any] = {
            "step": step,
            "samples": tensors.digest(self._samples) if self._samples else None,
        }
        line |= {"learningRates": rates, "weights": _norms(weights), "optimizer": _norms(optimizer)}
        self._write({**line, "checksum": _checksum([weights, optimizer]) if self.save_at else None})
        self._samples, self._last, self._left = [], step, self._left - 1
        if not self._left:
            self.end()

    def end(self) -> None:
        """A comparison never returns from here, so that a rehearsal publishes no model."""
        self._left = 0
        line: dict[str, Any] = {"end": True, "from": self._from, "world": self._world}
        if self._killed:
            self._write(line)
            if self._killed == str(self._rank):
                os.kill(os.getpid(), signal.SIGKILL)
            return
        if self.save_at and self._from is not None:
            saved = dict(tensors.leaves(self._final(self._path.with_name("saved"))))
            numbers = {n: x for n, x in saved.items() if type(x) in (int, float) and not clocks.encode(x)}
            line |= {"saved": {**_norms(saved), **numbers}, "checksum": _checksum(saved)}
        self._write(line)
        if self.save_at:
            waiting.forever()

    def _write(self, line: dict[str, Any]) -> None:
        with open(self._path, "a") as file:
            file.write(json.dumps(line) + "\n")


def _readable(found: Any) -> dict[str, Any]:
    every = ((name, each) for name, each in tensors.leaves(found) if isinstance(each, torch().Tensor))
    return {name: tensors.local(each) for name, each in every if tensors.is_readable(each)}


def _norms(found: dict[str, Any]) -> dict[str, float]:
    values = {
        name: each if each.is_floating_point() else each.double() for name, each in _readable(found).items()
    }
    return {name: math.sqrt(each.squares) for name, each in norms.measure(values).items()}


def _checksum(found: Any) -> str:
    return tensors.digest([tensors.checksum(each) for each in _readable(found).values()])
