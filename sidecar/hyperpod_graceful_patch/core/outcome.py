"""The decision: a history in, an outcome out."""

import signal
from dataclasses import dataclass

from . import failures
from .failures import signal_name
from .history import INTERRUPTED_CODE, POST_TRAIN, TRAIN, Attempt, History, Worker

_MOST_NAMED = 8  # the termination message holds 4 KiB


@dataclass(frozen=True)
class Outcome:
    name: str
    exit: int
    detail: str


def decide(attempt: Attempt | None) -> Outcome:
    if attempt is None:
        return Outcome("idle", 0, "no training had started")
    if failed := failures.failed_workers(attempt):
        return _failure(attempt, failed[0])
    if attempt.fault:
        reason = ": ".join(filter(None, [attempt.fault.reason, attempt.fault.message]))
        return Outcome("failed", 1, f"the agent reported a fault: {reason[:300]}")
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


def handled(attempt: Attempt | None) -> bool | None:
    """Whether every worker that got the drain signal had a handler for it. None if none got it."""
    signalled = [worker for worker in attempt.workers if worker.handled is not None] if attempt else []
    return all(map(_had_handler, signalled)) if signalled else None


def describe(state: str, history: History) -> str:
    """A few words on one of the agent's states, for the sidecar's timeline."""
    attempt = history.current
    if state == "running" and attempt.start:
        where = f"attempt {attempt.start.number} as node rank {attempt.start.node_rank}"
        return f"{where}: {attempt.stage} x{len(attempt.workers)}" if attempt.stage else where
    if state in ("completed", "faulted"):
        outcome = decide(attempt)
        return outcome.detail if outcome.name == "failed" else history.abort_reason or outcome.detail
    return {"ready": "waiting for /start", "stopping": "told to /stop"}.get(state, "starting its workers")


def _failure(attempt: Attempt, worker: Worker) -> Outcome:
    own, cause = failures.of_worker(attempt, worker), failures.cause_of(attempt)
    what = f"raised {own.message}" if own.kind == "exception" else own.summary
    named = own.rank is not None and attempt.stage == TRAIN
    detail = f"{f'rank {own.rank}' if named else _name(attempt, worker)} {what}"
    if cause and (cause.rank, cause.message) != (own.rank, own.message):
        who = f"pod {cause.pod}" if cause.rank is None else f"rank {cause.rank} on {cause.pod}"
        detail = f"{who} failed first: {cause.message}; then {detail[:150]}"
    # A rank that raised and then hung was killed by us, so its exit code says nothing.
    code = 1 if worker.answered or worker.missed_deadline else worker.result or 1
    return Outcome("failed", code if code > 0 else 128 - code, detail)


def _name(attempt: Attempt, worker: Worker) -> str:
    if attempt.stage != TRAIN:
        return f"the {attempt.stage} script"
    rank = failures.global_rank(attempt, worker)
    return f"local rank {worker.local_rank}" if rank is None else f"rank {rank}"


def _had_handler(worker: Worker) -> bool:
    # Python always catches SIGINT, and dies of it if the script does not catch KeyboardInterrupt.
    return bool(worker.handled) and worker.result != -signal.SIGINT


def _saved(attempt: Attempt) -> str | None:
    if saved := attempt.drain_checkpoint:
        return f"saved step {saved.step} to {saved.path[:300]}"
    if any(worker.asked_to_save for worker in attempt.workers) and attempt.not_saved:
        return f"nothing was saved: {attempt.not_saved[:300]}"
    return None


def _interruption(attempt: Attempt) -> str:
    cause, count = attempt.interrupted_by or "termination", len(attempt.workers)
    if attempt.drain_checkpoint:
        return f"{_saved(attempt)}"
    if lost := [worker for worker in attempt.workers if worker.failed]:
        return f"cut short by {cause}: {_name(attempt, lost[0])} lost a peer in a collective"
    drained = [worker for worker in attempt.workers if worker.handled is not None]
    if not drained or attempt.stage == POST_TRAIN:
        asked = sum(worker.asked_to_save for worker in attempt.workers)
        stopped = f"{asked} of {count} workers stopped when they were asked to save"
        return _saved(attempt) or (stopped if asked else f"cut short by {cause}")
    name = signal_name(min(drained[0].signals - {signal.SIGKILL}))
    if attempt.stage != TRAIN:
        return f"the {attempt.stage} script exited after {name}"
    if died := [worker for worker in drained if not _had_handler(worker)]:
        return f"{len(died)} of {count} workers had no handler for {name} and died of it, saving nothing"
    return f"{len(drained)} of {count} workers exited after {name}"
