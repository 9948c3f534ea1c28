"""`checkpoint`: has a running job save now, and prints what it saved."""

import argparse
import secrets
from collections.abc import Iterator

from hyperpod_graceful.cli import job_data
from hyperpod_graceful.cli.connection import Poller, api_errors
from hyperpod_graceful.cli.output import print_data
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.errors import CommandError
from hyperpod_graceful.model.fields import field
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.names import NAME
from hyperpod_graceful.model.settings import CHECKPOINT_REQUEST, SAVE_RESULT
from hyperpod_graceful.status.lookup import NOT_ENABLED, JobName, Lookup, job_name
from hyperpod_graceful.status.records import JobRecords
from hyperpod_graceful_patch.log import suppress
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.records import SaveResult


class _AnswerHidden(CommandError):
    exit_code = 3  # not 0, because a script that goes on would take it that the work is saved


def main(args: argparse.Namespace) -> int:
    wanted, request = job_name(args.job), secrets.token_hex(8)
    name = wanted.name
    late = f"timed out: {name} has not answered, though it may still save; see `{NAME} status {name}`"
    poller = Poller(args, args.timeout, late)
    with api_errors():
        job = _ask(poller.kube, wanted, request)
    while not (result := poller.read(lambda lookup: _look(lookup, job, request))):
        poller.pause()
    if not (saved := result.checkpoint):
        raise CommandError(f"{name} did not save: {result.refusal}")
    if args.output == "text":
        print(f"{name} saved step {saved.step} to {saved.path} in {saved.seconds:.1f}s")
    else:
        data = {"job": name, "namespace": job.namespace, "checkpoint": job_data.checkpoint(saved)}
        print_data(data, args.output)
    return 0


def _ask(kube: Kube, wanted: JobName, request: str) -> Job:
    """Annotates the job, unless what the user may read shows that it cannot save."""
    lookup = Lookup(kube)
    records = lookup.job(wanted)
    kind, name = KINDS[records.kind], wanted.name
    if not records.job_hidden:
        _require_running(records if records.job else lookup.known_job(wanted))
    if records.not_enabled:
        raise CommandError(NOT_ENABLED)
    changes = {"metadata": {"annotations": {CHECKPOINT_REQUEST: request}}}
    try:
        return kind.read_job(kube.patch(kind.path(kube.namespace, name), changes))
    except ApiError as error:
        if error.status != 403:
            raise
        ask = f"ask your platform team for patch on {kind.plural} in namespace {kube.namespace}"
        raise CommandError(f"you may not annotate {name} ({error}); {ask}") from None


def _look(lookup: Lookup, job: Job, request: str) -> SaveResult | None:
    records = lookup.job(JobName(job.name, job.kind), job.uid, with_pods=False)
    results = records.report.saves if records.report else _answers_in_events(records)
    if result := next((each for each in results if each.id == request), None):
        return result
    if not lookup.has_reports and "events" in lookup.forbidden:
        hidden = "to see its answer, you need the right to list jobreports or Events"
        raise _AnswerHidden(f"{job.name} has been asked to save; {hidden}")
    if not records.job_hidden and records.verdict != "pending":  # The operator answers for a pending job.
        _require_running(records)
    return None


def _answers_in_events(records: JobRecords) -> Iterator[SaveResult]:
    for event in records.events:
        if text := field(event, "metadata", "annotations", SAVE_RESULT):
            with suppress(ValueError):
                yield codec.decode(SaveResult, text)


def _require_running(records: JobRecords) -> None:
    if records.verdict != "running":
        raise CommandError(f"{records.name} cannot save, because it is not running: it is {records.verdict}")
