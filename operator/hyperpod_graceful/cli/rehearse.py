"""`rehearse`: starts a job on this machine, terminates it, and says what a preemption would have cost."""

import argparse
import contextlib
import signal
import sys
import uuid

from hyperpod_graceful.cli import run
from hyperpod_graceful.cli.output import print_data
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.settings import MARGIN
from hyperpod_graceful.rehearsal.exactness import compare_runs
from hyperpod_graceful.rehearsal.lost_rank import kill_and_compare, kill_and_resume
from hyperpod_graceful.rehearsal.plan import Plan
from hyperpod_graceful.rehearsal.preemption import evict_and_resume, terminate_once
from hyperpod_graceful.rehearsal.result import Result, as_data
from hyperpod_graceful_patch import variables

_AT_STEP, _STEPS = 5, 10


def main(args: argparse.Namespace) -> int:
    _settle_options(args)
    plan = _plan(args)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the job is not left behind
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    if args.output == "text":
        return int(not _rehearse(plan, args).passed)
    with contextlib.redirect_stdout(sys.stderr):  # the job's own output would spoil the data
        result = _rehearse(plan, args)
    print_data(as_data(result), args.output)
    return int(not result.passed)


def _rehearse(plan: Plan, args: argparse.Namespace) -> Result:
    if args.kill_rank is not None and args.compare:
        return kill_and_compare(plan, args.kill_rank, args.at_step or _AT_STEP, args.steps or _STEPS, _say)
    if args.kill_rank is not None:
        return kill_and_resume(plan, args.kill_rank, args.at_step or _AT_STEP, _say)
    if args.compare:
        return compare_runs(plan, args.at_step or _AT_STEP, args.steps or _STEPS, _say)
    if args.resume:
        return evict_and_resume(plan, args.after, _say)
    return terminate_once(plan, args.after, _say)


def _settle_options(args: argparse.Namespace) -> None:
    """Refuses options that contradict each other, and sets those that others imply."""
    stepping = "--compare" if args.compare else args.kill_rank is not None and "--kill-rank"
    restarting = stepping or ("--nodes" if args.nodes > 1 else args.resume and "--resume")
    if restarting and args.stock:
        raise InputError(f"{restarting} cannot count steps under --stock, since a stock job reports none")
    if stepping and args.checkpoint is False:
        raise InputError(
            f"{stepping} tries the resume of --checkpoint auto, so it cannot go with --checkpoint off"
        )
    if stepping and args.after:
        raise InputError(f"{stepping} saves at a step and not at a time: use --at-step in place of --after")
    if (args.at_step and not stepping) or (args.steps and not args.compare):
        raise InputError("--at-step and --steps go with --compare, and --at-step also with --kill-rank")
    args.resume = bool(restarting)
    args.checkpoint = True if stepping else args.checkpoint
    args.checkpoint_on_failure |= args.kill_rank is not None


def _plan(args: argparse.Namespace) -> Plan:
    environ = run.environment(args)
    environ.setdefault(variables.LINK_SECRET, uuid.uuid4().hex)
    if args.resume:
        environ.setdefault(variables.RUN_ID, f"rehearsal-{uuid.uuid4()}")
    saving = environ.get(variables.CHECKPOINT) == "auto"
    default = variables.DEFAULT_CHECKPOINT_DRAIN_TIMEOUT if saving else variables.DEFAULT_DRAIN_TIMEOUT
    entrypoint = [] if args.stock else run.launcher([])
    return Plan(run.words(args), environ, entrypoint, (args.drain_timeout or default) + MARGIN, args.nodes)


def _say(text: str) -> None:
    print(f"[rehearse] {text}", flush=True)
