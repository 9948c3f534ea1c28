"""The rehearsals that terminate a job: once, or once and then with a replacement."""

import dataclasses
import math
import time

from hyperpod_graceful.rehearsal.local_job import LocalJob, Narrate
from hyperpod_graceful.rehearsal.plan import Plan
from hyperpod_graceful.rehearsal.result import Result, findings
from hyperpod_graceful.rehearsal.start import started
from hyperpod_graceful.rehearsal.trace import Trace, temporary_trace
from hyperpod_graceful.rehearsal.verdicts import Restart, steps_lost, summary

# How long a job trains before its eviction: by default, and at the least when --after has run out sooner.
_TRAINING_SECONDS, _LEAST_TRAINING_SECONDS = 10.0, 3.0
# Ranks in these frameworks always record their steps. A loop that calls only should_stop does not.
_FRAMEWORKS = ("transformers", "lightning", "resumable")


def terminate_once(plan: Plan, after: float | None, say: Narrate) -> Result:
    """With no `after`, the job is terminated when it has ended."""
    with started(plan, say) as job:
        job.wait(seconds=after or math.inf)
        termination = job.terminate()
    result = Result(
        not termination.went_wrong,
        termination=termination,
        reports=(termination.report,),
        saved=termination.saved,
    )
    for line in (*summary(termination), *findings(result)):
        say(line)
    return result


def evict_and_resume(plan: Plan, after: float | None, say: Narrate) -> Result:
    with temporary_trace() as trace:
        environ = {**plan.environ, **trace.variables(save_at=0, steps=1)}
        with started(dataclasses.replace(plan, environ=environ), say) as job:
            _train(job, trace, after)
            first = job.evict()
            for line in summary(first):
                say(line)
            interrupted = first.saved and first.record and first.record.outcome == "interrupted"
            restart = _restart(job, trace) if interrupted else None

    lost, reason = steps_lost(first, restart)
    reports = (first.report, restart.termination.report if restart else None)
    result = Result(lost == 0, reason, first, reports, lost, saved=first.saved)
    for line in findings(result):
        say(line)
    say(f"steps lost: {'cannot tell' if lost is None else lost} ({reason})")
    return result


def _train(job: LocalJob, trace: Trace, after: float | None) -> None:
    """Waits until the job has work to lose. Loading and a slow first step do not count as training."""

    def training() -> bool:
        protection = job.protection
        if protection and protection.protected and protection.by in _FRAMEWORKS:
            return trace.has_step()
        return protection is not None

    due = time.monotonic() + (after or 0.0)
    job.wait(training)
    least = _LEAST_TRAINING_SECONDS if after else _TRAINING_SECONDS
    job.wait(seconds=max(least, due - time.monotonic()))


def _restart(job: LocalJob, trace: Trace) -> Restart:
    others = job.pods.nodes[:-1]
    trace.clear()
    job.say(f"starting a replacement for node {len(others)}" if others else "starting it again")
    job.replace()
    job.wait(trace.has_step)
    took_step = trace.has_step()
    stayed = took_step or job.state() == "completed" or all(node.exit_code is None for node in others)
    return Restart(job.terminate(), took_step, stayed)
