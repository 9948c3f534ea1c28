"""Why a worker failed, and whether that is a cause or only the effect of another rank's end."""

import re
import signal

from ..protocol import Failure, Raised
from .history import TRAIN, Attempt, Worker

# An exception is an effect if it comes from torch's communication and speaks of a lost or silent peer.
_COMMUNICATION = re.compile(r"gloo|nccl|c10d|TCPStore|\bDist(Backend|Network|Store)?Error", re.IGNORECASE)
_PEER_LOST = re.compile(
    r"by (remote )?peer|broken pipe|timed out|timeout|remote process|RemoteError|failed to recv"
    r"|connection (was )?(likely )?(closed|reset|refused)|communicator was aborted|socket closed",
    re.IGNORECASE,
)
_IN_COLLECTIVE = re.compile(r"/torch/(distributed|autograd|cuda|nn/parallel)/")
_CHILD_KILLED = re.compile(r"SIGKILL|signal: Killed")
_BELOW_SECONDS = 60.0  # a nested launcher takes up to 30 s to stop the other ranks before it exits
_NOTICE_SECONDS = 2.0  # the operator's notice can come this long after the failure that it explains


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def first(*failures: Failure | None) -> Failure | None:
    return min(filter(None, failures), key=lambda failure: (failure.effect, failure.elapsed), default=None)


def of_worker(attempt: Attempt, worker: Worker, pod: str = "") -> Failure:
    """For a worker that has failed."""
    raised, code = _exception(worker), worker.result or 1
    was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL) and not worker.answered
    if worker.oom_killed and (was_killed or (raised and _CHILD_KILLED.search(raised.message))):
        kind, summary, raised = "oom", "was killed for lack of memory (OOM)", None
    elif raised:
        kind, summary = "exception", f"raised {raised.exception[:80]}"
    elif code < 0:
        kind, summary = "signal", f"died of {signal_name(-code)}"
    else:
        kind, summary = "exit", f"exited with code {code}"
    moment = raised.monotonic if raised else worker.exited_at
    return Failure(
        *(kind, summary, raised.message if raised else summary, pod),
        at=attempt.wall_time(moment),
        elapsed=moment - attempt.began,
        rank=raised.rank if raised and raised.rank is not None else global_rank(attempt, worker),
        # NCCL's watchdog aborts the process when a collective fails, with no exception.
        effect=_is_effect(raised) if raised else code in (-signal.SIGABRT, 128 + signal.SIGABRT),
        lines=raised.lines if raised else worker.last_lines,
    )


def failed_workers(attempt: Attempt) -> list[Worker]:
    """The cause first. Those that only lost a terminated peer are left out."""
    found = {worker: of_worker(attempt, worker) for worker in attempt.workers if worker.failed}
    kept = [worker for worker, failure in found.items() if not _lost_terminated_peer(attempt, failure)]
    return sorted(kept, key=lambda worker: (found[worker].effect, found[worker].elapsed, worker.exit_order))


def of_attempt(attempt: Attempt, pod: str) -> Failure | None:
    """The first failure on this pod."""
    found = [of_worker(attempt, worker, pod) for worker in failed_workers(attempt)[:1]]
    if fault := attempt.fault:
        kind = "log-rule" if fault.reason.startswith("Log") else "fault"
        summary = "broke a log rule" if kind == "log-rule" else "was reported as faulted"
        message = ": ".join(filter(None, [fault.reason, fault.message]))[:300]
        times = (attempt.wall_time(fault.at), fault.at - attempt.began)
        found.append(Failure(kind, summary, message, pod, *times, lines=fault.lines))
    late = [worker for worker in attempt.workers if worker.missed_deadline]
    if late and not found:
        # The others are usually waiting for the one that is in no collective, or whose stack differs.
        stacks = [worker.last_lines for worker in late]
        worker = min(late, key=lambda worker: (_may_be_waiting(worker), stacks.count(worker.last_lines)))
        summary, moment = "was killed at the deadline", worker.exited_at or attempt.drain_began or 0.0
        times = (attempt.wall_time(moment), moment - attempt.began)
        rank = global_rank(attempt, worker)
        effect = _may_be_waiting(worker)
        found.append(Failure("deadline", summary, summary, pod, *times, rank, effect, worker.last_lines))
    return first(*found)


def cause_of(attempt: Attempt) -> Failure | None:
    """The first failure of all pods, if it explains those after it. A kill at the deadline does not."""
    found = attempt.first_failure
    return found if found and not found.effect and found.kind != "deadline" else None


def global_rank(attempt: Attempt, worker: Worker) -> int | None:
    if attempt.start is None or attempt.stage != TRAIN:
        return None
    return attempt.start.node_rank * len(attempt.workers) + worker.local_rank


def _exception(worker: Worker) -> Raised | None:
    below = worker.raised_below
    end = worker.raised.monotonic if worker.raised else worker.exited_at
    return below if below and 0 <= end - below.monotonic < _BELOW_SECONDS else worker.raised


def _may_be_waiting(worker: Worker) -> bool:
    """Whether a worker that was killed at the deadline was in torch's communication, or gave no stack."""
    return not worker.last_lines or bool(_IN_COLLECTIVE.search(worker.last_lines[-1]))


def _is_effect(raised: Raised) -> bool:
    return bool(_COMMUNICATION.search(raised.message) and _PEER_LOST.search(raised.message))


def _lost_terminated_peer(attempt: Attempt, failure: Failure) -> bool:
    if not failure.effect or cause_of(attempt):
        return False
    moment = attempt.began + failure.elapsed
    noticed = attempt.noticed_at is not None and attempt.noticed_at <= moment + _NOTICE_SECONDS
    return noticed or (attempt.terminated_at is not None and attempt.terminated_at <= moment)
