"""`wait`: waits until a job has ended, and says how in its exit code."""

import argparse
import time
from dataclasses import replace
from functools import partial

from hyperpod_graceful.cli import job_data, job_text
from hyperpod_graceful.cli.connection import Poller
from hyperpod_graceful.cli.output import print_data, print_note
from hyperpod_graceful.model.errors import CommandError, InputError, TimedOut
from hyperpod_graceful.model.jobs import FINAL_VERDICTS, Job
from hyperpod_graceful.status.lookup import JobName, Lookup, job_name
from hyperpod_graceful.status.records import JobRecords

# For this long we keep reading a job whose end is not yet certain. The operator writes a report within
# seconds, and an API server that has just started can briefly refuse a request that it will allow.
SETTLE_SECONDS = 15.0


def main(args: argparse.Namespace) -> int:
    name = job_name(args.job)
    poller = Poller(args, args.timeout, f"timed out: {name.name} has not been seen to end")
    try:
        records = _wait(poller, name)
    except TimedOut:
        raise
    except CommandError as error:  # exit 1 would say that the job failed
        raise InputError(str(error)) from None
    if args.output == "text":
        print(job_text.headline(records, time.time()))
    else:
        print_data(job_data.overview(records), args.output)
    return 0 if records.verdict == "completed" else 1


def _wait(poller: Poller, name: JobName) -> JobRecords:
    records = poller.read(lambda lookup: lookup.known_job(name))
    for note in records.notes:
        print_note(note)
    if _conclusive(records) or not (records.job or records.report or records.pods):
        return records
    # From here on it goes by UID, so that a later job of the same name is not taken for this one.
    job, uid = records.job, records.uid
    while job and job.verdict not in FINAL_VERDICTS:
        poller.pause()
        job = poller.read(partial(Lookup.live_job, key=job.key, uid=uid))
    return _settled(poller, JobName(records.name, records.kind), uid, job)


def _settled(poller: Poller, name: JobName, uid: str | None, ended: Job | None) -> JobRecords:
    """The records of a job that has ended or cannot be seen, once its report or Events have caught up."""
    since = time.monotonic()
    while True:
        records = poller.read(partial(Lookup.job, wanted=name, uid=uid, with_pods=not ended))
        if _conclusive(records):
            return records
        if records.job and records.verdict in FINAL_VERDICTS:
            ended = records.job
        if not ended and (records.verdict not in FINAL_VERDICTS or records.pods):
            since = time.monotonic()
        elif time.monotonic() - since >= SETTLE_SECONDS or (ended and poller.expired):
            break
        poller.pause()
    if records.job_hidden and not ended:
        raise CommandError("; ".join(records.notes))
    return replace(records, job=ended)  # the job's time to live may have run out meanwhile


def _conclusive(records: JobRecords) -> bool:
    if records.report:  # until the report has the verdict, it may lack the first failure too
        return records.report.verdict in FINAL_VERDICTS and records.verdict in FINAL_VERDICTS
    return records.job is not None and records.verdict in FINAL_VERDICTS
