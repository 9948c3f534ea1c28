"""What a rehearsal found, as text and as data."""

from dataclasses import dataclass

from hyperpod_graceful.model.names import Json
from hyperpod_graceful.rehearsal.comparison import Comparison
from hyperpod_graceful.rehearsal.termination import Termination
from hyperpod_graceful_patch.protocol import codec, records


@dataclass(frozen=True)
class Result:
    passed: bool
    reason: str | None = None  # why the second start passed or did not
    termination: Termination | None = None  # of the first start, unless it was killed as --compare does
    reports: tuple[records.AttemptReport | None, ...] = ()  # one for each start
    steps_lost: int | None = None
    comparison: Comparison | None = None
    saved: records.Checkpoint | None = None

    @property
    def resume_check(self) -> str | None:
        return next((report.resume_check for report in self.reports[1:] if report), None)

    @property
    def incidents(self) -> list[records.Incident]:
        return list(dict.fromkeys(each for report in self.reports if report for each in report.incidents))


def findings(result: Result) -> list[str]:
    """The lines that come before the verdict. A script names its tensors, so they are made safe to print."""
    lines = [f"incident ({each.kind}): {each.text}" for each in result.incidents]
    if result.resume_check:
        lines.append(f"the resume's own check: {result.resume_check}")
    if result.comparison:
        lines += [
            f"step {each.step}, rank {each.rank}: {each.text}" for each in result.comparison.differences
        ]
        if not result.comparison.samples_compared:
            lines.append("the samples were not compared, because the ranks could not see them")
    return [codec.printable(line) for line in lines]


def as_data(result: Result) -> Json:
    termination, saved = result.termination, result.saved
    record = termination.record if termination else None
    return {
        "passed": result.passed,
        "outcome": record.outcome if record else None,
        "exit": termination.code if termination else None,
        "seconds": round(termination.seconds, 2) if termination else None,
        "detail": record.detail if record else None,
        "checkpoint": {"step": saved.step, "path": saved.path} if saved else None,
        "stepsLost": result.steps_lost,
        "reason": result.reason,
        "resumeCheck": result.resume_check,
        "incidents": [{"kind": each.kind, "text": each.text} for each in result.incidents],
        "comparison": _comparison_data(result.comparison) if result.comparison else None,
    }


def _comparison_data(comparison: Comparison) -> Json:
    return {
        "steps": comparison.steps,
        "ranks": comparison.ranks,
        "bitIdentical": comparison.bit_identical,
        "largestDeviation": comparison.largest_deviation,
        "samplesCompared": comparison.samples_compared,
        "differences": [
            {"step": each.step, "rank": each.rank, "part": each.part, "text": each.text}
            for each in comparison.differences
        ],
    }
