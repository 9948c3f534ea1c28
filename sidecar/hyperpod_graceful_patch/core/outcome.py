"""The decision: a history in, an outcome out."""

import signal
from dataclasses import dataclass

from .history import POST_TRAIN, TRAIN, Attempt, History, Worker

_MOST_NAMED = 8  # the termination message holds 4 KiB


@dataclass(frozen=True)
class Outcome:
    name: str
    exit: int
    detail: str


def decide(attempt: Attempt | None) -> Outcome:
    if attempt is None:
        return Outcome("idle", 0, "no training had started")
    if failed := [worker for worker in attempt.workers if worker.failed]:
        first = min(failed, key=lambda worker: worker.exit_order)
        code = first.code or 1
        how = f"exited with code {code}" if code > 0 else f"died of {signal_name(-code)}"
        return Outcome("failed", code if code > 0 else 128 - code, f"{_name(attempt, first)} {how}")
    if attempt.fault:
        return Outcome("failed", 1, f"the agent reported a fault: {attempt.fault[:200]}")
    if late := [worker for worker in attempt.workers if worker.missed_deadline]:
        names = [f"{_name(attempt, worker)} (pid {worker.pid})" for worker in late[:_MOST_NAMED]]
        if len(late) > _MOST_NAMED:
            names.append(f"{len(late) - _MOST_NAMED} more")
        return Outcome("timed-out", 124, f"killed at the deadline: {', '.join(names)}")
    if attempt.finished:
        count = len(attempt.workers)
        detail = f"{count} of {count} workers finished"
        return Outcome("completed", 0, detail if attempt.stage == TRAIN else "every stage finished")
    return Outcome("interrupted", 143, _interruption(attempt))


def describe(state: str, history: History) -> str:
    """A few words on one of the agent's states, for the sidecar's timeline."""
    attempt = history.current
    if state == "running" and attempt.start:
        where = f"attempt {attempt.start.number} as node rank {attempt.start.node_rank}"
        return f"{where}: {attempt.stage} x{len(attempt.workers)}" if attempt.stage else where
    if state in ("completed", "faulted"):
        return history.abort_reason or decide(attempt).detail
    return {"ready": "waiting for /start", "stopping": "told to /stop"}.get(state, "starting its workers")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _name(attempt: Attempt, worker: Worker) -> str:
    if attempt.stage != TRAIN:
        return f"the {attempt.stage} script"
    if attempt.start is None:
        return f"local rank {worker.local_rank}"
    return f"rank {attempt.start.node_rank * len(attempt.workers) + worker.local_rank}"


def _interruption(attempt: Attempt) -> str:
    signalled = [worker for worker in attempt.workers if worker.signals]
    if not signalled or attempt.halted or attempt.stage == POST_TRAIN:
        return f"cut short by {attempt.interrupted_by or 'termination'}"
    name = signal_name(min(signalled[0].signals))
    if attempt.stage != TRAIN:
        return f"the {attempt.stage} script exited after {name}"
    return f"{len(signalled)} of {len(attempt.workers)} workers exited after {name}"
