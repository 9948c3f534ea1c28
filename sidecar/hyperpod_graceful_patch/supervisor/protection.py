"""Warns early if a preemption would lose the ranks' work, and withdraws the warning when it is wrong."""

import math

from .. import console
from ..config import PatchConfig
from ..core import protection
from ..core.attempt import TRAIN
from ..core.history import History
from ..processes.proc import Process
from ..protocol.rank_link import StartupWarning
from ..protocol.records import Protection

# Scripts set their handlers once they have loaded, so we look only this long after their last import.
_FIRST_LOOK_SECONDS = 45.0
_LOOK_SECONDS = 30.0
_LOADING_SECONDS = 600.0  # A script may import modules, or load a framework's model, for this long.
_MOST_RISKS = 5


class ProtectionWatch:
    def __init__(self, config: PatchConfig, history: History) -> None:
        self.current: Protection | None = None  # It outlives an attempt, until the next shows otherwise.
        self._config, self._history = config, history
        self._look_at = self._loading_until = math.inf
        self._warning_stands = False
        self.new_attempt()

    def new_attempt(self) -> None:
        self.framework: str | None = None  # That of the loop which the ranks have entered.
        self._imported: set[str] = set()
        self._risks: dict[str, StartupWarning] = {}

    def workers_started(self) -> None:
        now = self._history.clock()
        self._look_at, self._loading_until = now + _FIRST_LOOK_SECONDS, now + _LOADING_SECONDS

    def still_importing(self) -> None:
        later = min(self._history.clock() + _FIRST_LOOK_SECONDS, self._loading_until)
        self._look_at = max(self._look_at, later)

    def imported(self, framework: str) -> None:
        self._imported.add(framework)
        if self._config.checkpoint:
            self._look_at = max(self._look_at, self._loading_until)

    def entered_loop(self, framework: str) -> None:
        self.framework = framework
        self._update(protection.in_loop(framework, self._risks.values()))

    def warn(self, risk: StartupWarning) -> None:
        if risk.text not in self._risks and len(self._risks) < _MOST_RISKS:
            self._risks[risk.text] = risk
            _say(risk.text, risk.protected)
            if self.framework:
                self.entered_loop(self.framework)

    @property
    def is_due(self) -> bool:
        """Whether to look at the signal handlers of ranks that are in no loop of ours."""
        attempt = self._history.current
        outside_loop = attempt.training and attempt.stage == TRAIN and not (self.framework or attempt.notice)
        return outside_loop and self._history.clock() >= self._look_at

    def look(self, ranks: list[Process]) -> None:
        self._look_at = self._history.clock() + _LOOK_SECONDS
        number, start = self._config.drain_signal, self._history.current.start
        handles = all(rank.catches(number) or rank.ignores(number) for rank in ranks)
        nodes = start.nodes if start else 1
        found = protection.outside_loop(self._config, handles, self._imported, nodes, self._risks.values())
        if ranks and found != self.current:
            self._update(found)
            self._warning_stands = not found.protected
            for text in found.warnings:
                if text not in self._risks:
                    _say(text, found.protected)

    def _update(self, found: Protection) -> None:
        if self._warning_stands and found.protected:
            self._warning_stands = False
            how = f"handle {self._config.drain_signal.name}" if found.by == "handler" else "are in their loop"
            console.say(f"protected: the ranks now {how}, so the earlier warning no longer holds")
        self.current = found


def _say(text: str, protected: bool) -> None:
    console.say(f"{'warning' if protected else 'not protected'}: {text}")
