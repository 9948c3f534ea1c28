"""The rehearsals of `--kill-rank`: a rank dies, and the job goes on from the survivors' save."""

import dataclasses
from dataclasses import dataclass

from hyperpod_graceful.rehearsal import exactness
from hyperpod_graceful.rehearsal.local_job import LocalJob, Narrate
from hyperpod_graceful.rehearsal.plan import Plan
from hyperpod_graceful.rehearsal.result import Result, findings
from hyperpod_graceful.rehearsal.start import started
from hyperpod_graceful.rehearsal.trace import RESUMED, UNDISTURBED, Trace, temporary_trace
from hyperpod_graceful.rehearsal.verdicts import what_happened
from hyperpod_graceful_patch.protocol import records

_STEPS_BEFORE_KILL = 2  # in a comparison, after the step that both runs begin from
_NOTICE_SECONDS = 20.0


@dataclass(frozen=True)
class Killed:
    """How the start went in which the rank was to die."""

    step: int | None  # the last that the rank ended
    report: records.AttemptReport | None
    why_not_saved: str | None

    @property
    def saved(self) -> records.Checkpoint | None:
        return self.report.checkpoints[-1] if self.report and not self.why_not_saved else None


def kill_and_resume(plan: Plan, rank: int, at_step: int, say: Narrate) -> Result:
    with temporary_trace() as trace:
        say(f"the first start has rank {rank} killed after step {at_step}")
        killed = _kill(plan, trace, trace.variables(0, at_step, rank), rank, say)
        result = _not_saved(killed)
        if killed.saved and killed.step:
            say("starting it again")
            trace.clear()
            with started(_with(plan, trace.variables(0, 1)), say) as job:
                job.wait(trace.has_step)
                took_step, second = trace.has_step(), job.terminate()
            resumed = second.report.resumed_step if second.report else None
            result = dataclasses.replace(result, reports=(killed.report, second.report))
            if resumed is None or not took_step:
                why = f"step {killed.saved.step} was saved, but no step followed it: {what_happened(second)}"
                result = dataclasses.replace(result, reason=f"THE RESUME FAILED: {why}")
            else:
                lost = killed.step - resumed
                reason = f"steps lost: {lost} (killed after step {killed.step}, resumed from step {resumed})"
                result = dataclasses.replace(result, passed=lost <= 1, reason=reason, steps_lost=lost)
    return _told(result, say)


def kill_and_compare(plan: Plan, rank: int, save_at: int, steps: int, say: Narrate) -> Result:
    """Both runs begin from one checkpoint, so the script needs no seed."""
    with temporary_trace() as trace:
        more = _STEPS_BEFORE_KILL + steps
        say(f"the first start saves at step {save_at}, trains on, and records {more} steps")
        first = exactness.record(_with(plan, trace.variables(save_at, more)), trace, say)
        if exactness.without_reference(first):
            return _told(exactness.judge(first, None), say)
        say(f"the second start resumes there, and has rank {rank} killed {_STEPS_BEFORE_KILL} steps later")
        killed = _kill(plan, trace, trace.variables(save_at, _STEPS_BEFORE_KILL, rank), rank, say)
        if not (killed.saved and killed.step):
            return _told(_not_saved(killed), say)
        step = killed.saved.step
        say(f"the third start resumes from step {step}, and records the rest again")
        after = {
            each: [x for x in found if x.number > step] for each, found in first.undisturbed.steps.items()
        }
        last = exactness.record(_with(plan, trace.variables(save_at, max(1, len(after[0])))), trace, say)
    undisturbed = dataclasses.replace(first.undisturbed, steps=after, starts_from=step)
    result = exactness.judge(dataclasses.replace(first, undisturbed=undisturbed, report=killed.report), last)
    lost = None if result.steps_lost is None else killed.step - step
    return _told(dataclasses.replace(result, passed=result.passed and (lost or 0) <= 1, steps_lost=lost), say)


def _kill(plan: Plan, trace: Trace, variables: dict[str, str], rank: int, say: Narrate) -> Killed:
    def has_recorded() -> bool:
        return any(each.complete or rank in each.ended for each in map(trace.read, (UNDISTURBED, RESUMED)))

    trace.clear()
    with started(_with(plan, variables), say) as job:
        job.wait(has_recorded)
        run = max(map(trace.read, (UNDISTURBED, RESUMED)), key=lambda each: len(each.steps))
        if not has_recorded():
            return Killed(None, None, f"the job ended before that step: {what_happened(job.terminate())}")
        if rank not in run.ended or not run.steps[rank]:
            job.kill()
            why = (
                f"its ranks are 0 to {max(run.steps)}" if rank not in run.ended else "it took no further step"
            )
            return Killed(None, None, f"rank {rank} was not killed, since {why}")
        job.wait(lambda: _with_loss(job), plan.grace + _NOTICE_SECONDS)
        job.kill()
        report, step = _with_loss(job), run.steps[rank][-1].number
        warnings = job.protection.warnings if job.protection else ()
    if report is None:
        return Killed(step, None, next(iter(warnings), "no rank was left that could have saved"))
    is_saved = report.checkpoints and (
        report.checkpoints[-1].reason == "failure" or report.checkpoints[-1].step >= step
    )
    return Killed(step, report, None if is_saved else "the survivors saved nothing")


def _with_loss(job: LocalJob) -> records.AttemptReport | None:
    """The pod of a rank that was killed may have gone before it heard how the save went."""
    reports = (each for node in job.pods.nodes for each in (node.attempt, *node.report.attempts) if each)
    return next((each for each in reports if any(x.kind == records.RANK_LOST for x in each.incidents)), None)


def _not_saved(killed: Killed) -> Result:
    reason = f"NOTHING WAS SAVED: {killed.why_not_saved}"
    return Result(False, reason, reports=(killed.report,), saved=killed.saved)


def _with(plan: Plan, variables: dict[str, str]) -> Plan:
    return dataclasses.replace(plan, environ={**plan.environ, **variables})


def _told(result: Result, say: Narrate) -> Result:
    for line in (*findings(result), f"{result.reason}"):
        say(line)
    return result
