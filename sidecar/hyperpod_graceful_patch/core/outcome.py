"""Decides the outcome of an attempt and of the pod, with the exit code and the sentence that explains it."""

import json
import signal
from dataclasses import dataclass, replace

from ..protocol.records import COMMAND_ENDED
from . import failures, losses
from .attempt import POST_TRAIN, TRAIN, Attempt
from .failures import signal_name
from .history import History
from .worker import INTERRUPTED_CODE, Worker, shell_code

UNKNOWN = "unknown"  # It is not ours to say, so there is no record and no closing line.

_TIMED_OUT_CODE = 124
_CODES_OF_A_STOP = (0, 128 + signal.SIGINT, 128 + signal.SIGKILL, INTERRUPTED_CODE)
_MOST_NAMED = 8  # The termination message holds only 4 KiB.


@dataclass(frozen=True)
class Outcome:
    name: str
    exit: int
    detail: str

    @property
    def is_recorded(self) -> bool:
        """With no record, the kubelet takes the log's last lines for the termination message."""
        return self.name != UNKNOWN and self.detail != COMMAND_ENDED

    def closing_line(self, seconds: float) -> str | None:
        if self.name == UNKNOWN:
            return self.detail or None
        detail = json.dumps(self.detail, ensure_ascii=False)
        return f"outcome={self.name} exit={self.exit} seconds={seconds} detail={detail}"


@dataclass(frozen=True)
class CommandEnd:
    """How the command as a whole has ended, or is about to."""

    code: int = 0  # As a shell gives it, if it has ended.
    by_itself: bool = False
    has_trained: bool = True  # A launcher or a rank has shown itself.
    is_resident: bool = False  # Its launcher is one that stays until it is terminated, as the agent does.
    ran_as_stock: bool = False
    expects_agent: bool = False
    owes_outcome: bool = False  # As in Platform.
    unprotected: str | None = None  # Why its ranks were out of our reach.
    missed_deadline: bool = False  # It was left to finish, and did not.


def of_pod(history: History, end: CommandEnd, timed_out_exit: int = _TIMED_OUT_CODE) -> Outcome:
    ranks = decide(history.latest)
    if history.gave_up:
        outcome = Outcome("interrupted", INTERRUPTED_CODE, history.gave_up)
    else:
        outcome = of_command(ranks, end, history.current.stopped)
    if outcome.name == "timed-out" and not end.by_itself:
        outcome = replace(outcome, exit=timed_out_exit)
    # An inexact resume bears on the model, however well the pod then ends.
    inexact = [each.progress.resume_check for each in history.attempts if each.progress.is_inexact]
    if inexact and outcome.name != UNKNOWN:
        return replace(outcome, detail=f"{outcome.detail}; the resume was {inexact[-1]!s:.200}")
    return outcome


def of_command(ranks: Outcome, end: CommandEnd, attempt_was_over: bool = False) -> Outcome:
    """`ranks` is what the attempts alone say. Only the agent, or a command that ran to its end, exits 0."""
    is_nothing_to_us = end.by_itself and (end.is_resident or not (end.has_trained or end.owes_outcome))
    if end.ran_as_stock or is_nothing_to_us:
        return Outcome(UNKNOWN, end.code, "")
    if end.is_resident:
        return ranks
    if end.expects_agent and not end.has_trained:
        return _without_agent(end)
    if end.by_itself:
        if ranks.name not in ("idle", "completed"):
            return replace(ranks, exit=end.code)
        if end.code:
            return Outcome("failed", end.code, f"the command exited with code {end.code}")
        return ranks if ranks.name == "completed" else Outcome("completed", 0, "the command finished")
    if ranks.name == "idle" and end.unprotected:
        return Outcome("interrupted", INTERRUPTED_CODE, f"nothing was saved: {end.unprotected}")
    if ranks.name == "idle":
        return replace(ranks, exit=INTERRUPTED_CODE)
    if ranks.name == "completed":
        name, code = (
            ("timed-out", _TIMED_OUT_CODE) if end.missed_deadline else ("interrupted", INTERRUPTED_CODE)
        )
        return Outcome(name, code, "a training run had finished, but the command had not")
    if attempt_was_over and ranks.name != "interrupted":
        return Outcome(
            "interrupted", INTERRUPTED_CODE, f"training was about to start again, after: {ranks.detail}"
        )
    return ranks


def _without_agent(end: CommandEnd) -> Outcome:
    if end.by_itself and end.code:
        return Outcome("failed", end.code, COMMAND_ENDED)
    if end.by_itself:
        return Outcome(UNKNOWN, 0, f"{COMMAND_ENDED}, so the pod will run it again")
    if end.code in _CODES_OF_A_STOP:
        return Outcome("idle", 0, "the agent had not started")
    return Outcome(UNKNOWN, end.code, "")  # The script has answered SIGTERM with an error of its own.


def decide(attempt: Attempt | None) -> Outcome:
    if attempt is None:
        return Outcome("idle", 0, "no training had started")
    if failed := failures.first_failed_worker(attempt):
        outcome, rescue = _failure(attempt, failed), attempt.progress.rescue
        return replace(outcome, detail=f"{outcome.detail}; {losses.result(rescue)}") if rescue else outcome
    if fault := attempt.fault:
        return Outcome("failed", 1, f"{fault.reporter} reported a fault: {fault.message[:300]}")
    if late := [worker for worker in attempt.workers if worker.missed_deadline]:
        names = [f"{_name(attempt, worker)} (pid {worker.pid})" for worker in late[:_MOST_NAMED]]
        if len(late) > _MOST_NAMED:
            names.append(f"{len(late) - _MOST_NAMED} more")
        saved = f"; {_saved(attempt)}" if _saved(attempt) else ""
        return Outcome("timed-out", _TIMED_OUT_CODE, f"killed at the deadline: {', '.join(names)}{saved}")
    if attempt.finished:
        count = len(attempt.workers)
        detail = f"{count} of {count} workers finished"
        return Outcome("completed", 0, detail if attempt.stage == TRAIN else "every stage finished")
    return Outcome("interrupted", INTERRUPTED_CODE, _interruption(attempt))


def handled(attempt: Attempt | None) -> bool | None:
    """Whether every worker that got the drain signal had a handler for it. None if none got it."""
    signalled = [worker for worker in attempt.workers if worker.had_handler is not None] if attempt else []
    return all(map(_had_handler, signalled)) if signalled else None


def _failure(attempt: Attempt, worker: Worker) -> Outcome:
    own, cause = failures.of_worker(attempt, worker), failures.root_cause(attempt)
    detail = _bad_end(attempt, worker)
    if cause and (cause.rank, cause.message) != (own.rank, own.message):
        who = f"pod {cause.pod}" if cause.rank is None else f"rank {cause.rank} on {cause.pod}"
        detail = f"{who} failed first: {cause.message}; then {detail[:150]}"
    # A rank that raised and then hung was killed by us, so its exit code says nothing.
    code = 1 if worker.is_expected(worker.result) or worker.missed_deadline else worker.result or 1
    return Outcome("failed", shell_code(code), detail)


def _bad_end(attempt: Attempt, worker: Worker) -> str:
    end = failures.of_worker(attempt, worker)
    who = f"rank {end.rank}" if end.rank is not None and attempt.stage == TRAIN else _name(attempt, worker)
    return f"{who} raised {end.message}" if end.kind == "exception" else f"{who} {end.summary}"


def _name(attempt: Attempt, worker: Worker) -> str:
    if attempt.stage != TRAIN:
        return f"the {attempt.stage} script"
    rank = attempt.global_rank(worker)
    return f"local rank {worker.local_rank}" if rank is None else f"rank {rank}"


def _had_handler(worker: Worker) -> bool:
    # Python always catches SIGINT, and dies of it if the script does not catch KeyboardInterrupt.
    return bool(worker.had_handler) and worker.result != -signal.SIGINT


def _saved(attempt: Attempt) -> str | None:
    if saved := attempt.progress.drain_checkpoint:
        return f"saved step {saved.step} to {saved.path[:300]}"
    why = attempt.progress.not_saved_reason
    return f"nothing was saved: {why[:300]}" if why else None


def _interruption(attempt: Attempt) -> str:
    cause, count = attempt.interrupted_by or "termination", len(attempt.workers)
    ended_badly = [worker for worker in attempt.workers if worker.ended_badly]
    if attempt.progress.drain_checkpoint:
        errors = [_bad_end(attempt, worker) for worker in ended_badly if not worker.failed]
        return f"{_saved(attempt)}; on the way out, {errors[0]}" if errors else f"{_saved(attempt)}"
    if ended_badly:
        return f"cut short by {cause}: {_name(attempt, ended_badly[0])} lost a peer in a collective"
    drained = [worker for worker in attempt.workers if worker.had_handler is not None]
    if not drained or attempt.stage == POST_TRAIN:
        asked = sum(worker.was_asked_to_save for worker in attempt.workers)
        stopped = f"{asked} of {count} workers stopped when they were asked to save"
        return _saved(attempt) or (stopped if asked else f"cut short by {cause}")
    name = signal_name(min(drained[0].signals - {signal.SIGKILL}))
    if attempt.stage != TRAIN:
        return f"the {attempt.stage} script exited after {name}"
    if died := [worker for worker in drained if not _had_handler(worker)]:
        return f"{len(died)} of {count} workers had no handler for {name} and died of it, saving nothing"
    return f"{len(drained)} of {count} workers exited after {name}"
