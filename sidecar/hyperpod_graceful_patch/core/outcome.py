"""Decides an attempt's outcome, its exit code and the sentence that explains them."""

import signal
from dataclasses import dataclass, replace

from . import failures
from .attempt import POST_TRAIN, TRAIN, Attempt
from .failures import signal_name
from .worker import INTERRUPTED_CODE, Worker

_MOST_NAMED = 8  # The termination message holds only 4 KiB.


@dataclass(frozen=True)
class Outcome:
    name: str
    exit: int
    detail: str


def decide(attempt: Attempt | None) -> Outcome:
    if attempt is None:
        return Outcome("idle", 0, "no training had started")
    if failed := failures.first_failed_worker(attempt):
        return _failure(attempt, failed)
    if fault := attempt.fault:
        return Outcome("failed", 1, f"{fault.reporter} reported a fault: {fault.message[:300]}")
    if late := [worker for worker in attempt.workers if worker.missed_deadline]:
        names = [f"{_name(attempt, worker)} (pid {worker.pid})" for worker in late[:_MOST_NAMED]]
        if len(late) > _MOST_NAMED:
            names.append(f"{len(late) - _MOST_NAMED} more")
        saved = f"; {_saved(attempt)}" if _saved(attempt) else ""
        return Outcome("timed-out", 124, f"killed at the deadline: {', '.join(names)}{saved}")
    if attempt.finished:
        count = len(attempt.workers)
        detail = f"{count} of {count} workers finished"
        return Outcome("completed", 0, detail if attempt.stage == TRAIN else "every stage finished")
    return Outcome("interrupted", INTERRUPTED_CODE, _interruption(attempt))


def with_resume(outcome: Outcome, attempts: list[Attempt]) -> Outcome:
    """An inexact resume bears on the model, however well the pod then ends."""
    for progress in (each.progress for each in reversed(attempts) if each.progress.is_inexact):
        return replace(outcome, detail=f"{outcome.detail}; the resume was {progress.resume_check!s:.200}")
    return outcome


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
    return Outcome("failed", code if code > 0 else 128 - code, detail)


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
