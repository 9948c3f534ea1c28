"""The rehearsal that shows whether a resumed run is the run that the job would have had.

The first start saves, trains on undisturbed and records its next steps. The second resumes from that save and
records them again. So the script needs no seed, and need not train to its end.
"""

import dataclasses
from dataclasses import dataclass

from hyperpod_graceful.rehearsal.comparison import Comparison, compare
from hyperpod_graceful.rehearsal.local_job import Narrate
from hyperpod_graceful.rehearsal.plan import Plan
from hyperpod_graceful.rehearsal.result import Result, findings
from hyperpod_graceful.rehearsal.start import started
from hyperpod_graceful.rehearsal.termination import Termination
from hyperpod_graceful.rehearsal.trace import RESUMED, UNDISTURBED, Run, Trace, temporary_trace
from hyperpod_graceful.rehearsal.verdicts import what_happened
from hyperpod_graceful_patch.protocol import codec, records


@dataclass(frozen=True)
class Recording:
    """What one start recorded. A loop writes to one of the two runs, according to how it began."""

    undisturbed: Run
    resumed: Run
    report: records.AttemptReport | None = None
    termination: Termination | None = None  # if the job ended before it had recorded everything


def compare_runs(plan: Plan, save_at: int, steps: int, say: Narrate) -> Result:
    with temporary_trace() as trace:
        plan = dataclasses.replace(plan, environ={**plan.environ, **trace.variables(save_at, steps)})
        say(f"the first start saves at step {save_at}, trains on, and records {steps} steps")
        first, second = record(plan, trace, say), None
        if without_reference(first) is None:
            say(f"the second start resumes from step {first.undisturbed.starts_from}, and records them again")
            second = record(plan, trace, say)
    result = judge(first, second)
    for line in findings(result):
        say(line)
    say(f"{result.reason}")
    return result


def judge(first: Recording, second: Recording | None) -> Result:
    step = first.undisturbed.starts_from
    saves = first.report.checkpoints if first.report else ()
    saved = next((each for each in saves if each.step == step), None)
    reports = (first.report, second.report if second else None)
    failed = Result(False, termination=first.termination, reports=reports, saved=saved)
    if second is None or step is None:
        return dataclasses.replace(failed, reason=f"CANNOT COMPARE: {without_reference(first)}")
    if why := _not_resumed(step, second):
        return dataclasses.replace(failed, reason=f"THE RESUME FAILED: step {step} was saved, but {why}")
    comparison = compare(first.undisturbed, second.resumed)
    if not comparison.steps:
        why = (
            f"the script itself saved step {second.resumed.starts_from}, and that was resumed; change --steps"
        )
        return dataclasses.replace(failed, reason=f"CANNOT COMPARE: {why}")
    passed, reason = not comparison.differences, _verdict(comparison, second.resumed)
    return Result(passed, reason, None, reports, 0, comparison, saved)


def record(plan: Plan, trace: Trace, say: Narrate) -> Recording:
    def recorded() -> bool:
        return trace.read(UNDISTURBED).complete or trace.read(RESUMED).complete

    trace.clear()
    with started(plan, say) as job:
        job.wait(recorded)
        termination = None if recorded() else job.terminate()
        job.kill()  # the ranks stand still inside their loop, so that no code after the training runs
        report = termination.report if termination else job.pods.nodes[0].attempt
    return Recording(trace.read(UNDISTURBED), trace.read(RESUMED), report, termination)


def without_reference(first: Recording) -> str | None:
    """Why the first start gave no undisturbed steps to compare with."""
    if first.resumed.steps:
        return "the first start resumed an earlier run. Leave out --run-id, and use an empty output folder"
    if first.termination and first.termination.went_wrong:
        return f"the first start did not go well: {what_happened(first.termination)}"
    if first.termination:
        return "the job ended, and no loop that --checkpoint auto can save had recorded its steps"
    if first.undisturbed.starts_from is None or first.undisturbed.first_step is None:
        return "the loop took no step after a save. Choose an earlier step with --at-step"
    return None


def _not_resumed(saved: int, second: Recording) -> str | None:
    if second.termination:
        return f"the second start ended before it had taken its steps: {what_happened(second.termination)}"
    resumed = second.resumed.starts_from
    if resumed is None:
        return "the second start did not resume from it"
    return f"the second start resumed from step {resumed}" if resumed < saved else None


def _verdict(comparison: Comparison, resumed: Run) -> str:
    if comparison.differences:
        first = comparison.differences[0]
        return f"THE RESUMED RUN DIFFERS, first at step {first.step}: {codec.printable(first.text)}"
    ranks = f"{comparison.ranks} rank{'s' * (comparison.ranks != 1)}"
    steps = f"{comparison.steps} step{'s' * (comparison.steps != 1)}"
    compared = f"{steps} after step {resumed.starts_from}, on {ranks}"
    if comparison.bit_identical:
        return f"the resumed run is bit-identical to the undisturbed one ({compared})"
    deviation = 100 * comparison.largest_deviation
    how = f"a norm differs by {deviation:.2g}%" if deviation else "the last bits of some values differ"
    return (
        f"the resumed run matches the undisturbed one ({compared}), but is not bit-identical:"
        f" {how}, which rounding can explain"
    )
