"""`rehearse`: starts a job on this machine, terminates it, and says what a preemption would have cost."""

import argparse
import contextlib
import dataclasses
import math
import signal
import sys
import uuid

from hyperpod_graceful.cli import run
from hyperpod_graceful.cli.output import print_data
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.names import PREFIX, Json
from hyperpod_graceful.model.settings import MARGIN
from hyperpod_graceful.rehearsal.local_job import Plan, Result, start_and_terminate
from hyperpod_graceful_patch import protocol

_LEAST_TIMEOUT = 10
# With --resume, how long a start trains at the least: by default, and when --after has run out sooner.
_TRAINING_SECONDS, _LEAST_TRAINING_SECONDS = 10.0, 3.0


def main(args: argparse.Namespace) -> int:
    plan = _plan(args)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job is not left behind
    if args.output == "text":
        return int(not _rehearse(plan, args.resume)["passed"])
    with contextlib.redirect_stdout(sys.stderr):  # the job's own output would spoil the data
        result = _rehearse(plan, args.resume)
    print_data(result, args.output)
    return int(not result["passed"])


def _rehearse(plan: Plan, resume: bool) -> Json:
    """Prints the result as text, and returns it as data."""
    first = start_and_terminate(plan, _say)
    if first.state is None:
        _say(f"the command exited with {first.code} before it was terminated; its output above may say why")
        return _as_data(first, passed=False)
    for line in summary(first):
        _say(line)
    if not resume:
        return _as_data(first, passed=not _went_wrong(first))

    second = None
    if first.record and first.record.checkpoint and first.record.outcome == "interrupted":
        _say("starting it again")
        second = start_and_terminate(plan, _say)
    lost, why = steps_lost(first, second)
    _say(f"steps lost: {'cannot tell' if lost is None else lost} ({why})")
    return _as_data(first, passed=lost == 0, lost=lost)


def _as_data(result: Result, passed: bool, lost: int | None = None) -> Json:
    record = result.record
    saved = record.checkpoint if record else None
    return {
        "passed": passed,
        "outcome": record.outcome if record else None,
        "exit": result.code,
        "seconds": round(result.seconds, 2),
        "detail": record.detail if record else None,
        "checkpoint": {"step": saved.step, "path": saved.path} if saved else None,
        "stepsLost": lost,
    }


def summary(result: Result) -> list[str]:
    record = result.record
    outcome = record.outcome if record else "none (the stock agent reports none)"
    lines = [f"outcome: {outcome}", f"exit code: {result.code}"]
    lines.append(f"time from SIGTERM to exit: {result.seconds:.1f}s")
    fits = max(_LEAST_TIMEOUT, math.ceil(2 * result.seconds / 5) * 5)
    if record and record.checkpoint:
        lines.append(f"saved: step {record.checkpoint.step}, in {record.checkpoint.path}")
    if record and record.outcome == "timed-out":
        lines.append(f"the drain-timeout was too short to measure one: try --drain-timeout {2 * fits}s")
    elif loss := _loss(result):
        lines.append(f"NOTHING WAS SAVED: {loss}")
    else:
        lines.append(f'{PREFIX}drain-timeout: "{fits}s" would fit at least twice over')
    if result.state != "running":
        lines.append(
            f"the job had already {result.state}; to time a checkpoint, terminate it sooner with --after"
        )
    return lines


def steps_lost(first: Result, second: Result | None) -> tuple[int | None, str]:
    """The count, or None if it cannot be known, and the reason."""
    saved = first.record.checkpoint if first.record else None
    if first.state != "running" or (first.record and first.record.outcome == "completed"):
        return None, "the job ended before it could be interrupted"
    if saved is None or second is None:
        if _went_wrong(first):
            return None, "the job did not end cleanly"
        if _loss(first):
            return None, "nothing was saved, so all since the script's own last checkpoint"
        return None, "steps are counted only for Transformers and Lightning, with --checkpoint auto"
    if second.record is None or second.record.report is None or _went_wrong(second):
        return None, f"step {saved.step} was saved, but the second start did not go well; see its output"
    resumed = second.record.report.resumed_step
    if resumed is None:
        return saved.step, f"step {saved.step} was saved, but the second start did not resume from it"
    if resumed > saved.step:
        return None, f"step {saved.step} was saved, but the second start resumed from step {resumed}"
    return saved.step - resumed, f"stopped after step {saved.step}, resumed from step {resumed}"


def _plan(args: argparse.Namespace) -> Plan:
    environ = run.environment(args)
    saving = environ.get(protocol.CHECKPOINT) == "auto"
    default = protocol.DEFAULT_CHECKPOINT_DRAIN_TIMEOUT if saving else protocol.DEFAULT_DRAIN_TIMEOUT
    entrypoint = [] if args.stock else run.launcher([])
    plan = Plan(run.words(args), environ, entrypoint, (args.drain_timeout or default) + MARGIN, args.after)
    if not args.resume:
        return plan
    if args.stock:
        raise InputError("--resume cannot count steps under --stock, since the stock agent reports none")
    environ.setdefault(protocol.RUN_ID, f"rehearsal-{uuid.uuid4()}")
    least = _LEAST_TRAINING_SECONDS if args.after else _TRAINING_SECONDS
    return dataclasses.replace(plan, after=args.after or 0.0, least_training=least)


def _loss(result: Result) -> str | None:
    """Why an interrupted job is known to have saved nothing."""
    record = result.record
    if record is None or record.outcome != "interrupted" or record.checkpoint:
        return None
    if record.handled is False:
        return "the ranks died of the signal. For Transformers or Lightning, try --checkpoint auto"
    _, found, why = record.detail.partition("nothing was saved: ")
    return why if found else None


def _went_wrong(result: Result) -> bool:
    return result.record.outcome in ("failed", "timed-out") if result.record else result.state == "faulted"


def _say(text: str) -> None:
    print(f"[rehearse] {text}", flush=True)
