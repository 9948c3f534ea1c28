"""Jobs as people read them: the verdict and its cause first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from hyperpod_graceful.cli.output import clock, coloured, counted, duration, table, verdict_word
from hyperpod_graceful.kinds import DEFAULT_KIND
from hyperpod_graceful.model.reports import Attempt, FirstFailure, Report, report_name
from hyperpod_graceful.status.pod_rows import Row
from hyperpod_graceful.status.records import JobRecords
from hyperpod_graceful_patch.protocol.codec import printable

_MOST_ROWS = 20


def job_list(jobs: list[JobRecords], with_namespace: bool, now: float) -> str:
    """`jobs` are oldest first. One whose name a later job has taken goes by its report's name."""
    latest = {(each.kind, each.namespace, each.name): each for each in jobs}
    rows: list[list[object]] = [
        ["NAMESPACE", "NAME", "VERDICT", "PROTECTED", "ATTEMPTS", "LAST CHECKPOINT", "AGE"]
    ]
    for each in jobs:
        report, saved = each.report, each.last_checkpoint
        replaced = latest[each.kind, each.namespace, each.name] is not each
        name = report_name(report) if report and replaced else _name(each)
        protected = report and report.protection and ("yes" if report.protection.protected else "no")
        attempts, step = report and report.attempt_count, saved and f"step {saved.step}"
        age = each.created and duration(now - each.created)
        rows.append([each.namespace, name, verdict_word(each.verdict), protected, attempts, step, age])
    return table([row if with_namespace else row[1:] for row in rows])


def headline(records: JobRecords, now: float) -> str:
    return "\n".join(_headline(records, now))


def details(records: JobRecords, rows: list[Row], now: float, all_rows: bool) -> str:
    report, failure = records.report, records.first_failure
    sections = [headline(records, now)]
    if failure and failure.lines:
        sections.append("\n".join(["last lines of the first failure:", *(f"  {x}" for x in failure.lines)]))
    if report and report.attempts:
        heading = [
            "ATTEMPT",
            "BEGAN",
            "LASTED",
            "NODES",
            "OUTCOME",
            "FROM STEP",
            "SAVED STEP",
            "LOST",
            "CAUSE",
        ]
        sections.append(table([heading, *(_attempt_cells(each, now) for each in report.attempts)]))
    most = len(rows) if all_rows else _MOST_ROWS
    sections.append(_pod_table(rows, most) if rows else "The job has no pods, and none has ended.")
    footer = [f"Warning: {warning}" for warning in records.warnings]
    footer += [f"Suggestion: {suggestion}" for suggestion in records.suggestions]
    footer += _omissions(report, now) if report else ()
    return "\n\n".join(filter(None, [*sections, "\n".join(footer)]))


def _name(records: JobRecords) -> str:
    """As the commands take it. A HyperPodPyTorchJob goes by its name alone."""
    return records.name if records.kind == DEFAULT_KIND.name else f"{records.kind.lower()}/{records.name}"


def _headline(records: JobRecords, now: float) -> Iterator[str]:
    report, verdict = records.report, records.verdict
    line = f"{_name(records)}  {verdict_word(verdict)}"
    if report and report.finished:
        line += f" after {duration(report.finished - report.created)}"
    elif records.created and records.exists:
        line += f", submitted {duration(now - records.created)} ago"
    yield line + (f", {counted(report.attempt_count, 'attempt')}" if report and report.attempt_count else "")
    if report and report.released:
        yield f"deleted by release-after: {report.released}"
    if failure := records.first_failure:
        label = "first failure" if report else "first pod to fail"
        retried = " (it was retried)" if verdict == "completed" else ""
        yield f"{label}: {_place(failure)} at {clock(failure.at, now)}{retried}"
        yield f"  {printable(failure.message or failure.summary)}"
    if saved := records.last_checkpoint:
        yield f"last checkpoint: step {saved.step}, {saved.path} ({clock(saved.at, now)})"
    if report and (resumed := [each for each in report.attempts if each.resumed_step is not None]):
        last = resumed[-1]
        check = last.resume_check or "not checked"
        yield f"last resume: attempt {last.number}, from step {last.resumed_step}: {check}"
    if report and (costs := report.costs).lost_seconds >= 1:
        lost, saving = (
            _spent(costs.lost_seconds, costs.lost_gpu_seconds),
            _spent(costs.saving_seconds, costs.saving_gpu_seconds),
        )
        yield f"work lost: {lost}; spent saving: {saving}"
    if report and report.protection and not report.protection.protected:
        yield coloured("not protected: a preemption loses the steps since the last save", "yellow")


def _spent(seconds: float, gpu_seconds: float) -> str:
    hours = round(gpu_seconds / 3600, 1)
    return duration(seconds) + (f" ({hours:,.1f} GPU-hours)" if hours else "")


def _place(failure: FirstFailure) -> str:
    place = failure.pod if failure.rank is None else f"rank {failure.rank} on {failure.pod}"
    return f"{place} (node {failure.node})" if failure.node else place


def _attempt_cells(attempt: Attempt, now: float) -> list[object]:
    failure = attempt.failure
    cause = f"{_place(failure)}: {failure.message or failure.summary}" if failure else attempt.detail
    return [
        attempt.number,
        clock(attempt.began, now),
        duration((attempt.ended or now) - attempt.began),
        attempt.nodes,
        verdict_word(attempt.outcome or "running"),
        attempt.resumed_step,
        attempt.checkpoint and attempt.checkpoint.step,
        None if attempt.lost_seconds is None else duration(attempt.lost_seconds),
        cause,
    ]


def _pod_table(rows: list[Row], most: int) -> str:
    """In a large job, the rarest states are shown, since the odd one out is what the reader is after."""
    states = [str(row.outcome or row.state) for row in rows]
    frequency = Counter(states)
    order = sorted(range(len(rows)), key=lambda index: frequency[states[index]])
    lines: list[list[object]] = [["POD", "RANK", "STATE", "EXIT", "DRAIN", "CAUSE"]]
    for index in sorted(order[:most]):
        row = rows[index]
        drain = None if row.seconds is None else f"{row.seconds:.1f}s"
        cause = printable(f"{row.detail} (on {row.cause})" if row.cause else row.detail)
        lines.append([printable(row.pod), row.rank, verdict_word(states[index]), row.exit, drain, cause])
    if not (rest := Counter(states[index] for index in order[most:])):
        return table(lines)
    more = ", ".join(f"{number} {printable(state)}" for state, number in rest.most_common())
    return f"{table(lines)}\nand {more}; --all-pods shows them all"


def _omissions(report: Report, now: float) -> Iterator[str]:
    for gap in report.gaps:
        period = f"from {clock(gap.began, now)} to {clock(gap.ended, now)}"
        yield f"No operator watched this job {period}, so endings of that time may be missing."
    if dropped := [counted(number, kind[:-1]) for kind, number in asdict(report.dropped).items() if number]:
        yield f"To stay small, the report has dropped {', '.join(dropped)}."
