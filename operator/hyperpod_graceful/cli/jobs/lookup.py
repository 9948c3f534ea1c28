"""Reads jobs, reports, pods and Events. A missing right or CRD costs only what it hides."""

import argparse
import contextlib
import difflib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from hyperpod_graceful.cli.jobs.records import JobRecords, event_uid, latest_uid
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.model.errors import CommandError, InputError
from hyperpod_graceful.model.jobs import Job, read_job
from hyperpod_graceful.model.names import (
    JOB_API_VERSION,
    JOB_KIND,
    JOB_LABEL,
    JOB_PLURAL,
    NAME,
    PREFIX,
    Json,
    job_path,
)
from hyperpod_graceful.model.pods import Pod, read_pod
from hyperpod_graceful.model.reports import JOB_NAME_LABEL, Report, read_report, report_name, reports_path
from hyperpod_graceful.model.settings import Settings, resolve
from hyperpod_graceful.model.values import quoted

_HOW_TO_ENABLE = (
    f'annotate it with {PREFIX}enabled: "true" and submit it again. If it is annotated, run `{NAME} doctor`'
)
NOT_ENABLED = f"this job is not enabled: {_HOW_TO_ENABLE}"
_NO_RECORD = f"there is no record of this job's pods. If it is not enabled, {_HOW_TO_ENABLE}"
_NO_CRD = f"this cluster has no JobReport CRD, so past jobs show only while Events last; see `{NAME} doctor`"
_OUR_EVENTS = f"involvedObject.kind={JOB_KIND},source={NAME}"
_REPORTS = "jobreports"


def job_name(text: str) -> str:
    """Also takes KIND/NAME, as `kubectl get -o name` prints it."""
    name = re.sub(rf"(?i)^{JOB_KIND}s?(\.[a-z.]+)?/", "", text)
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", name):
        raise InputError(f"{quoted(text)} is not the name of a job; `{NAME} status` lists the jobs")
    return name


def connect(args: argparse.Namespace) -> Kube:
    kube = Kube.from_kubeconfig(args.context, args.namespace, args.kubeconfig)
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", kube.namespace):
        raise InputError(f"{quoted(kube.namespace)} is not the name of a namespace")
    return kube


def explained(error: ApiError) -> str:
    if error.status == 401:
        return f"the API server refuses your credentials ({error}); log in again"
    return f"{error}; check that `kubectl get pods` works in this context"


@contextlib.contextmanager
def api_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise CommandError(explained(error)) from None


class Lookup:
    """One look at the cluster. It raises ApiError, except that it notes a 403 or a 404 and goes on."""

    def __init__(self, kube: Kube, timeout: float = 60) -> None:
        self.kube, self._timeout = kube, timeout
        self._namespace: str | None = kube.namespace
        self.forbidden: set[str] = set()  # kinds of object, in the plural
        self.missing: set[str] = set()

    def job(self, name: str, uid: str | None = None, with_pods: bool = True) -> JobRecords:
        """The latest job of that name, or the one with that UID."""
        with ThreadPoolExecutor() as threads:
            asked_job = threads.submit(self.live_job, name)
            asked_reports = threads.submit(self._reports, labelSelector=f"{JOB_NAME_LABEL}={_label(name)}")
            asked_events = threads.submit(self._events, f"{_OUR_EVENTS},involvedObject.name={name}")
            pods = self._pods(name) if with_pods else []
        job, reports, events = asked_job.result(), asked_reports.result(), asked_events.result()
        uid = uid or latest_uid(job, reports, events)
        if job and job.uid != uid:  # the name, and with it the pods, now belong to a later job
            job, pods = None, []
        records = JobRecords(
            self.kube.namespace,
            name,
            job,
            report=next((report for report in reports if report.uid == uid), None),
            pods=pods,
            events=[event for event in events if event_uid(event) in (uid, None)],
            job_hidden=JOB_PLURAL in self.forbidden,
            notes=self.notes,
        )
        return replace(records, notes=(*records.notes, *_enabling_hint(records)))

    def live_job(self, name: str, uid: str | None = None) -> Job | None:
        body = self._get(JOB_PLURAL, job_path(self.kube.namespace, name))
        return read_job(body) if body and uid in (None, body["metadata"]["uid"]) else None

    def known_job(self, name: str) -> JobRecords:
        """Like `job`, but it also takes a report's name, and raises CommandError if nothing is found."""
        records = self.job(name)
        if records.job or records.report or (not records.job_hidden and (records.pods or records.events)):
            return records
        if records.job_hidden:
            raise CommandError(self._no_right(JOB_PLURAL))
        others = self.jobs()
        for other in others:
            if other.report and report_name(other.report) == name:
                return self.job(other.name, other.uid, with_pods=other.exists)
        close = difflib.get_close_matches(name, {other.name for other in others}, n=1)
        hint = (
            f"did you mean {close[0]}?" if close else f"`{NAME} status -A` lists the jobs of all namespaces"
        )
        unknown = f"no job {name} in namespace {self._namespace}, and no record of one; {hint}"
        raise InputError(f"\n{NAME}: ".join([unknown, *self.notes]))

    def jobs(self, all_namespaces: bool = False) -> list[JobRecords]:
        """Every job, live or past, without its pods."""
        if all_namespaces:
            self._namespace = None
        listed = self._list(JOB_PLURAL, self._path(f"/apis/{JOB_API_VERSION}", JOB_PLURAL))
        jobs = {job.uid: job for job in map(read_job, listed)}
        reports = {report.uid: report for report in self._reports()}
        names = {uid: (job.namespace, job.name) for uid, job in jobs.items()}
        names |= {uid: (report.namespace, report.job) for uid, report in reports.items()}
        events: dict[str, list[Json]] = {}
        for event in [] if self.has_reports else self._events(_OUR_EVENTS):
            if uid := event_uid(event):
                events.setdefault(uid, []).append(event)
                names[uid] = event["metadata"]["namespace"], event["involvedObject"]["name"]
        hidden = JOB_PLURAL in self.forbidden
        if hidden and not self.has_reports:
            raise CommandError(self._no_right(JOB_PLURAL))
        return [
            JobRecords(*name, jobs.get(uid), reports.get(uid), events=events.get(uid, []), job_hidden=hidden)
            for uid, name in names.items()
        ]

    @property
    def has_reports(self) -> bool:
        return _REPORTS not in self.forbidden | self.missing

    @property
    def notes(self) -> tuple[str, ...]:
        no_crd = [_NO_CRD] if _REPORTS in self.missing else []
        return (*map(self._no_right, sorted(self.forbidden)), *no_crd)

    def _no_right(self, kind: str) -> str:
        if self._namespace is None:
            return f"you may not list {kind} in all namespaces; name one with -n"
        ask = "ask your platform team for get and list on them, or name another namespace with -n"
        return f"you may not read {kind} in namespace {self._namespace}; {ask}"

    def _reports(self, **query: str) -> list[Report]:
        reports = []
        for body in self._list(_REPORTS, reports_path(self._namespace), **query):
            with contextlib.suppress(ValueError):  # one that the operator did not write
                reports.append(read_report(body))
        return reports

    def _pods(self, job: str) -> list[Pod]:
        found = self._list("pods", self._path("/api/v1", "pods"), labelSelector=f"{JOB_LABEL}={_label(job)}")
        return [read_pod(pod) for pod in found]

    def _events(self, selector: str) -> list[Json]:
        return self._list("events", self._path("/api/v1", "events"), fieldSelector=selector)

    def _path(self, api: str, kind: str) -> str:
        return f"{api}/namespaces/{self._namespace}/{kind}" if self._namespace else f"{api}/{kind}"

    def _list(self, kind: str, path: str, **query: str) -> list[Json]:
        found: list[Json] = (self._get(kind, path, **query) or {}).get("items") or []
        return found

    def _get(self, kind: str, path: str, **query: str) -> Json | None:
        try:
            return self.kube.get(path, self._timeout, **query)
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            (self.forbidden if error.status == 403 else self.missing).add(kind)
            return None


def _enabling_hint(records: JobRecords) -> list[str]:
    if records.not_enabled:
        return [NOT_ENABLED]
    if not records.job or records.report or records.events or records.pods:
        return []
    # With no pods to look at, it is unknown whether the template, the namespace or the chart turns it on.
    settings, _ = resolve([records.job.annotations or {}], Settings())
    return [] if settings.enabled else [_NO_RECORD]


def _label(name: str) -> str:
    return name[:63].rstrip(".-")
