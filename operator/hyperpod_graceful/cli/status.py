"""`status`: lists jobs, or shows how one is doing and why it ended."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

from hyperpod_graceful.cli import job_data, job_text
from hyperpod_graceful.cli.connection import Poller, api_errors, connect
from hyperpod_graceful.cli.output import print_data, print_note
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.names import Json
from hyperpod_graceful.status.lookup import JobName, Lookup, job_name
from hyperpod_graceful.status.pod_rows import read_rows


@dataclass(frozen=True)
class _View:
    data: Json
    text: str
    notes: tuple[str, ...]


def main(args: argparse.Namespace) -> int:
    if args.job is not None and args.all_namespaces:
        raise InputError("-A lists jobs; to see one, name its namespace with -n")
    name = None if args.job is None else job_name(args.job)

    def look(lookup: Lookup) -> _View:
        return _job_view(lookup, name, args.all_pods) if name else _list_view(lookup, args.all_namespaces)

    if args.watch:
        _watch(args, look)
    with api_errors():
        _show(look(Lookup(connect(args))), args.output)
    return 0


def _watch(args: argparse.Namespace, look: Callable[[Lookup], _View]) -> None:
    """Prints the view again whenever it changes, until the user interrupts."""
    poller, shown = Poller(args, timeout=None), None
    while True:
        view = poller.read(look)
        if not shown or view.data != shown.data:  # the text would differ each time, since it holds ages
            if shown and args.output != "json":
                print("---")
            _show(view, args.output, told=shown.notes if shown else ())
            shown = view
        poller.pause()


def _show(view: _View, output: str, told: tuple[str, ...] = ()) -> None:
    if output != "text":
        print_data(view.data, output)
    elif view.text:
        print(view.text, flush=True)
    for note in view.notes:
        if note not in told:
            print_note(note)


def _job_view(lookup: Lookup, name: JobName, all_pods: bool) -> _View:
    records = lookup.known_job(name)
    rows = read_rows(lookup.kube, records, all_logs=all_pods)
    text = job_text.details(records, rows, time.time(), all_rows=all_pods)
    return _View(job_data.details(records, rows), text, records.notes)


def _list_view(lookup: Lookup, everywhere: bool) -> _View:
    jobs = sorted(lookup.jobs(everywhere), key=lambda each: (each.namespace, each.created or 0, each.name))
    data = {"jobs": [job_data.overview(each) for each in jobs]}
    if not jobs:
        where = "any namespace" if everywhere else f"namespace {lookup.kube.namespace}; -A looks in all"
        return _View(data, "", (f"no jobs in {where}", *lookup.notes))
    return _View(data, job_text.job_list(jobs, everywhere, time.time()), lookup.notes)
