"""One process that the launcher has started. Only the events below change it."""

import enum
import signal
from dataclasses import dataclass, field

from ..protocol.rank_link import Raised

INTERRUPTED_CODE = 128 + signal.SIGTERM
_LAUNCHER_SECONDS = 30.0  # A nested launcher raises its own exception this soon after its rank's.


class WorkerState(enum.Enum):
    """How far a drain has brought the worker. It keeps that state when it exits."""

    RUNNING = enum.auto()
    ASKED_TO_SAVE = enum.auto()  # Its ranks got a request to save in place of the signal.
    SAVED = enum.auto()  # The drain's checkpoint is whole, so the worker has only to leave.
    RAN_TO_END = enum.auto()  # Its ranks reached their last step instead.
    MISSED_DEADLINE = enum.auto()


@dataclass(eq=False)
class Worker:
    """It is a rank itself, or has ranks below it."""

    local_rank: int
    pid: int
    logs: tuple[str, ...] = ()  # The files of --tee or --redirects.
    rank: int | None = None  # The global rank, if the launcher knows it.
    state: WorkerState = WorkerState.RUNNING
    signals: set[int] = field(default_factory=set)  # Those that we or the launcher have sent.
    had_handler: bool | None = None  # For the drain signal. It is None until that has been sent.
    expects_sigterm: bool = False  # The pod is terminating, so others than we may send it.
    # What the Pythons in it have announced: the pid that was given each rank, and those in a process group.
    given_ranks: dict[object, int] = field(default_factory=dict)
    in_group: set[int] = field(default_factory=set)
    # How it ended.
    code: int | None = None  # As subprocess gives it: -N for signal N.
    rank_code: int | None = None  # The exit code of its ranks, if a drain held the processes above them.
    exited_at: float = 0.0
    raised: Raised | None = None  # By a rank.
    raised_below: Raised | None = None  # By another Python. It counts only if the worker then fails.
    oom_killed: bool = False
    has_outlived_loss: bool = False  # Its ranks end because another was lost, however they exit.
    last_lines: tuple[str, ...] = ()

    # Events.

    def signalled(self, number: int, has_handler: bool | None = None) -> None:
        if self.code is None:
            self.signals.add(number)
            if has_handler is not None:
                self.had_handler = has_handler and self.had_handler is not False

    def enter(self, state: WorkerState) -> None:
        """A worker only moves forward through the states."""
        if state.value > self.state.value:
            if self.state is WorkerState.SAVED and state is WorkerState.MISSED_DEADLINE:
                self.raised = None  # It raised on the way out that we had sent it on, which is no failure.
            self.state = state

    def raised_exception(self, raised: Raised, by_rank: bool) -> None:
        if raised.exception == "KeyboardInterrupt" and self.signals:
            return
        if by_rank:
            self.raised = self.raised or raised
        elif not self.raised_below or raised.monotonic - self.raised_below.monotonic > _LAUNCHER_SECONDS:
            self.raised_below = raised

    def ranks_exited(self, code: int, now: float) -> None:
        if self.rank_code is None:
            self.rank_code, self.exited_at = code, now

    def exited(self, code: int, now: float) -> None:
        self.code, self.exited_at = code, now

    # Questions.

    @property
    def result(self) -> int | None:
        return self.code if self.rank_code is None else self.rank_code

    @property
    def was_asked_to_save(self) -> bool:
        return self.state in (WorkerState.ASKED_TO_SAVE, WorkerState.SAVED, WorkerState.RAN_TO_END)

    @property
    def missed_deadline(self) -> bool:
        return self.state is WorkerState.MISSED_DEADLINE

    def is_expected(self, code: int | None) -> bool:
        """Whether that exit code is a proper answer to what the worker has been told."""
        signals = {*self.signals, signal.SIGTERM} if self.expects_sigterm else self.signals
        codes = [0, *(code for number in signals for code in (-number, 128 + number))]
        return code in codes or (code == INTERRUPTED_CODE and (bool(signals) or self.was_asked_to_save))

    @property
    def ended_badly(self) -> bool:
        if self.raised and self.result != 0:
            return True  # The exception counts even if the worker has not exited, or was killed first.
        return self.result is not None and not (self.missed_deadline or self.is_expected(self.result))

    @property
    def failed(self) -> bool:
        """After the drain's save our own exit unwinds the script, so an error then is no failure."""
        return self.ended_badly and self.state is not WorkerState.SAVED

    @property
    def finished(self) -> bool:
        undisturbed = not self.signals and self.state in (WorkerState.RUNNING, WorkerState.RAN_TO_END)
        return self.code == 0 and undisturbed


def shell_code(code: int) -> int:
    """As a shell gives an exit code. In subprocess's, -N means signal N."""
    return 128 - code if code < 0 else code
