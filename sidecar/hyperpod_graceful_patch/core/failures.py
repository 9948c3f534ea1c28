"""Why a worker failed, and which failure was the first. A secondary one only shows that a rank was lost."""

import math
import re
import signal

from ..protocol.rank_link import Raised
from ..protocol.records import Failure
from . import losses
from .attempt import Attempt, Event
from .worker import Worker

# An exception is secondary if it comes from torch's communication and speaks of a lost or silent peer.
_COMMUNICATION = re.compile(r"gloo|nccl|c10d|TCPStore|\bDist(Backend|Network|Store)?Error", re.IGNORECASE)
_PEER_LOST = re.compile(
    r"by (remote )?peer|broken pipe|timed out|timeout|remote process|RemoteError|failed to recv"
    r"|connection (was )?(likely )?(closed|reset|refused)|communicator was aborted|socket closed",
    re.IGNORECASE,
)
_IN_COLLECTIVE = re.compile(r"/torch/(distributed|autograd|cuda|nn/parallel)/")
_CHILD_KILLED = re.compile(r"SIGKILL|signal: Killed")
_BELOW_SECONDS = 60.0  # A nested launcher takes up to 30 s to stop the other ranks before it exits.
_NOTICE_SECONDS = 2.0  # The operator's notice can come this long after the failure that it explains.


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def speaks_of_lost_peer(message: str) -> bool:
    return bool(_COMMUNICATION.search(message) and _PEER_LOST.search(message))


def first(*failures: Failure | None) -> Failure | None:
    """The one order of failures: primary before secondary, then the earliest, then the first given."""
    return min(
        filter(None, failures), key=lambda failure: (failure.is_secondary, failure.elapsed), default=None
    )


def of_worker(attempt: Attempt, worker: Worker, pod: str = "") -> Failure:
    """Describes the end of a worker that ended badly."""
    raised, code = _exception(worker), worker.result or 1
    was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL) and not worker.is_expected(code)
    if worker.oom_killed and (was_killed or (raised and _CHILD_KILLED.search(raised.message))):
        kind, summary, raised = "oom", "was killed for lack of memory (OOM)", None
    elif raised:
        kind, summary = "exception", f"raised {raised.exception[:80]}"
    elif code < 0:
        kind, summary = "signal", f"died of {signal_name(-code)}"
    else:
        kind, summary = "exit", f"exited with code {code}"
    moment = raised.monotonic if raised else worker.exited_at
    # NCCL's watchdog aborts the process when a collective fails, with no exception.
    has_aborted = code in (-signal.SIGABRT, 128 + signal.SIGABRT)
    return Failure(
        *(kind, summary, raised.message if raised else summary, pod),
        *_times(attempt, moment),
        rank=raised.rank if raised and raised.rank is not None else attempt.global_rank(worker),
        is_secondary=worker.has_outlived_loss
        or (speaks_of_lost_peer(raised.message) if raised else has_aborted),
        lines=raised.lines if raised else worker.last_lines,
    )


def first_failed_worker(attempt: Attempt) -> Worker | None:
    """A worker that only lost a terminated peer does not count."""
    found = {of_worker(attempt, worker): worker for worker in attempt.workers if worker.failed}
    failure = first(*(each for each in found if not _lost_terminated_peer(attempt, each)))
    return found[failure] if failure else None


def first_on_pod(attempt: Attempt, pod: str) -> Failure | None:
    worker = first_failed_worker(attempt)
    own = of_worker(attempt, worker, pod) if worker else None
    return first(own, _of_fault(attempt, pod), _of_loss(attempt, own)) or _of_deadline(attempt, pod)


def first_in_job(attempt: Attempt, pod: str) -> Failure | None:
    own, heard = first_on_pod(attempt, pod), attempt.job_failure
    if own:
        # The hub orders failures by one clock, so our own wins only if the hub cannot have heard of it.
        return own if not heard or own.is_secondary < heard.is_secondary else heard
    lost_terminated_pod = heard and heard.is_secondary and heard.kind != "deadline" and attempt.notice
    return None if lost_terminated_pod else heard


def root_cause(attempt: Attempt) -> Failure | None:
    """The failure that the hub has named, if it explains those after it. A kill at the deadline does not."""
    heard = first(attempt.job_failure, _of_loss(attempt, None))
    return heard if heard and not heard.is_secondary and heard.kind != "deadline" else None


def _of_fault(attempt: Attempt, pod: str) -> Failure | None:
    if not (fault := attempt.fault):
        return None
    kind, summary = (
        ("log-rule", "broke a log rule") if fault.is_log_rule else ("fault", "was reported as faulted")
    )
    times = _times(attempt, attempt.times[Event.FAULTED])
    return Failure(kind, summary, fault.message[:300], pod, *times, lines=fault.lines)


def _of_loss(attempt: Attempt, known: Failure | None) -> Failure | None:
    """A worker's own exit says more, so a death counts only once the survivors are done without one."""
    loss = attempt.progress.loss
    if loss is None or attempt.lost_at is None:
        return None
    if loss.summary in (losses.DIED, losses.FAILED):
        is_known = any(each and not each.is_secondary for each in (known, attempt.job_failure))
        if is_known or not attempt.progress.rescue:
            return None
    times = _times(attempt, attempt.lost_at)
    return Failure("lost", loss.summary, loss.summary, loss.pod, *times, next(iter(loss.ranks), None))


def _of_deadline(attempt: Attempt, pod: str) -> Failure | None:
    if not (late := [worker for worker in attempt.workers if worker.missed_deadline]):
        return None
    # The others are usually waiting for the one that is in no collective, or whose stack differs.
    stacks = [worker.last_lines for worker in late]
    worker = min(late, key=lambda worker: (_may_be_waiting(worker), stacks.count(worker.last_lines)))
    summary, rank = "was killed at the deadline", attempt.global_rank(worker)
    times = _times(attempt, worker.exited_at or attempt.times[Event.DRAIN_BEGAN])
    return Failure(
        "deadline", summary, summary, pod, *times, rank, _may_be_waiting(worker), worker.last_lines
    )


def _times(attempt: Attempt, moment: float) -> tuple[float, float]:
    """A failure's `at` and `elapsed`."""
    return attempt.wall_time(moment), moment - attempt.began


def _exception(worker: Worker) -> Raised | None:
    below = worker.raised_below
    end = worker.raised.monotonic if worker.raised else worker.exited_at
    return below if below and 0 <= end - below.monotonic < _BELOW_SECONDS else worker.raised


def _may_be_waiting(worker: Worker) -> bool:
    """Whether a worker that was killed at the deadline was in torch's communication, or gave no stack."""
    return not worker.last_lines or bool(_IN_COLLECTIVE.search(worker.last_lines[-1]))


def _lost_terminated_peer(attempt: Attempt, failure: Failure) -> bool:
    if not failure.is_secondary or root_cause(attempt):
        return False
    moment = attempt.began + failure.elapsed
    noticed_at = attempt.times.get(Event.NOTIFIED, math.inf) - _NOTICE_SECONDS
    return min(noticed_at, attempt.times.get(Event.TERMINATED, math.inf)) <= moment
