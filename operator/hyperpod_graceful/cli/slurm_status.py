"""`status` under Slurm: each start of a job, with its saves, verdict and ending."""

import argparse
import time
from collections.abc import Iterator

from hyperpod_graceful.cli.output import clock, counted, duration, print_data, print_note, table, verdict_word
from hyperpod_graceful.model.names import Json
from hyperpod_graceful.slurm.jobs import SlurmJob, look_up
from hyperpod_graceful_patch.platforms.slurm.history import JobStart
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.records import INEXACT

_WATCH_SECONDS = 5.0


def main(args: argparse.Namespace) -> int:
    shown = None
    while True:
        jobs, now = look_up(args.job), time.time()
        is_one = (
            len(jobs) == 1 and args.job is not None and (jobs[0].id == args.job or not args.job.isdecimal())
        )
        data = _details(jobs[0]) if is_one else {"jobs": [_overview(each) for each in jobs]}
        if data != shown:
            if shown and args.output != "json":
                print("---")
            if args.output != "text":
                print_data(data, args.output)
            elif jobs:
                print("\n".join(_text(jobs[0], now)) if is_one else _list(jobs, now), flush=True)
            if not jobs:
                print_note("none of your jobs from `hyperpod-graceful sbatch` has started yet")
        if not args.watch:
            return 0
        shown = data
        time.sleep(_WATCH_SECONDS)


def _plain(record: object) -> Json | None:
    return {key: value for key, value in codec.to_json(record).items() if key != "v"} if record else None


def _overview(job: SlurmJob) -> Json:
    return {
        "platform": "slurm",
        "id": job.id,
        "name": job.name,
        "verdict": job.verdict,
        "slurmState": job.live.state if job.live else None,
        "startCount": len(job.history.starts),
        "lastCheckpoint": _plain(job.last_checkpoint),
        "journal": job.path,
    }


def _details(job: SlurmJob) -> Json:
    run = job.history.run
    starts = [
        {
            "number": each.start.number,
            "began": each.start.at,
            "nodes": each.start.nodes,
            "resumedStep": each.resumed_step,
            "resumeCheck": _check(each),
            "checkpoints": [_plain(checkpoint) for checkpoint in each.checkpoints],
            "incidents": [_plain(warning) for warning in each.warnings],
            "steps": [_plain(step) for step in each.steps],
            "end": _plain(each.end),
        }
        for each in job.history.starts
    ]
    more = {"runId": run and run.run_id, "log": run and run.log, "firstFailure": _plain(job.first_failure)}
    return _overview(job) | more | {"starts": starts}


def _check(start: JobStart) -> str | None:
    """One inexact resume is not made up for by another step's."""
    return max(reversed(start.verdicts), key=lambda each: each.startswith(INEXACT), default=None)


def _list(jobs: list[SlurmJob], now: float) -> str:
    rows: list[list[object]] = [["JOBID", "NAME", "VERDICT", "STARTS", "LAST CHECKPOINT", "AGE"]]
    for job in jobs:
        starts, saved = job.history.starts, job.last_checkpoint
        age = duration(now - starts[0].start.at) if starts else None
        step = saved and f"step {saved.step}"
        rows.append([job.id, codec.printable(job.name), verdict_word(job.verdict), len(starts), step, age])
    return table(rows)


def _text(job: SlurmJob, now: float) -> Iterator[str]:
    starts = job.history.starts
    state = f"; Slurm says {job.live.state}" if job.live else ""
    name = codec.printable(job.name)
    yield f"job {job.id} ({name})  {verdict_word(job.verdict)}, {counted(len(starts), 'start')}{state}"
    if failure := job.first_failure:
        place = failure.pod if failure.rank is None else f"rank {failure.rank} on {failure.pod}"
        yield f"first failure: {place} at {clock(failure.at, now)}\n  {failure.message or failure.summary}"
    if saved := job.last_checkpoint:
        yield f"last checkpoint: step {saved.step}, {saved.path} ({clock(saved.at, now)})"
    if failure and failure.lines:
        yield from ["", "last lines of the first failure:", *(f"  {line}" for line in failure.lines)]
    if starts:
        heading = [
            "START",
            "BEGAN",
            "LASTED",
            "NODES",
            "FROM STEP",
            "RESUME",
            "SAVES",
            "SAVED STEP",
            "OUTCOME",
        ]
        yield from ["", table([[*heading, "DETAIL"], *(_row(job, each, now) for each in starts)])]
    elif job.verdict != "pending":
        yield "It has no journal: was it submitted with `hyperpod-graceful sbatch`?"
    yield from (f"Warning: {warning.text}" for each in starts for warning in each.warnings)


def _row(job: SlurmJob, start: JobStart, now: float) -> list[object]:
    began, end = start.start, start.end
    is_running = start is job.latest and job.verdict == "running"
    until = end.at if end else now if is_running else None
    return [
        *(began.number, clock(began.at, now), until and duration(until - began.at), began.nodes),
        *(start.resumed_step, _check(start), len(start.checkpoints)),
        start.checkpoints[-1].step if start.checkpoints else None,
        verdict_word(end.outcome if end else "running" if is_running else "unknown"),
        end.detail if end else "" if is_running else "it left no ending, as when its node fails",
    ]
