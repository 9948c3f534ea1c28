"""Reads jobs, reports, pods and Events. A missing permission or CRD leaves out only that resource."""

import difflib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.kinds import DEFAULT_KIND, KINDS, path_of
from hyperpod_graceful.model.errors import CommandError, InputError
from hyperpod_graceful.model.jobs import Job, JobKey
from hyperpod_graceful.model.names import (
    NAME,
    PREFIX,
    Json,
    label_value,
)
from hyperpod_graceful.model.reports import (
    JOB_NAME_LABEL,
    Report,
    readable_reports,
    report_name,
    reports_path,
)
from hyperpod_graceful.model.settings import Settings, resolve
from hyperpod_graceful.model.values import quoted
from hyperpod_graceful.status.pods import read_pods
from hyperpod_graceful.status.records import JobRecords, event_uid, latest_uid
from hyperpod_graceful_patch.log import ignored

_HOW_TO_ENABLE = (
    f'annotate it with {PREFIX}enabled: "true" and submit it again. If it is annotated, run `{NAME} doctor`'
)
NOT_ENABLED = f"this job is not enabled: {_HOW_TO_ENABLE}"
_NO_RECORD = f"there is no record of this job's pods. If it is not enabled, {_HOW_TO_ENABLE}"
_NO_CRD = f"this cluster has no JobReport CRD, so past jobs show only while Events last; see `{NAME} doctor`"
_REPORTS = "jobreports"


class JobName(NamedTuple):
    name: str
    kind: str | None = None  # None if the user named no kind


def job_name(text: str) -> JobName:
    """Also takes KIND/NAME, as `kubectl get -o name` prints it."""
    prefix, _, rest = text.partition("/")
    word = prefix.partition(".")[0].lower()
    kind = next(
        (each.name for each in KINDS.values() if rest and word in (each.name.lower(), each.plural)), None
    )
    name = rest if kind else text
    if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", name):
        raise InputError(f"{quoted(text)} is not the name of a job; `{NAME} status` lists the jobs")
    return JobName(name, kind)


class Lookup:
    """One reading of the cluster. It notes a 403 or a 404 and goes on, and raises any other ApiError."""

    def __init__(self, kube: Kube, timeout: float = 60) -> None:
        self.kube, self._timeout = kube, timeout
        self._namespace: str | None = kube.namespace
        self.forbidden: set[str] = set()  # resources, by their plural names
        self.missing: set[str] = set()
        self._kinds_in_use = {DEFAULT_KIND.name}
        self._refusals: dict[JobKey, str] = {}  # why we do not cover a job that exists

    def job(self, wanted: JobName, uid: str | None = None, with_pods: bool = True) -> JobRecords:
        """The latest job of that name, or the one with that UID. Raises InputError if two kinds have one."""
        name, kinds = wanted.name, [kind for kind in KINDS if wanted.kind in (None, kind)]
        keys = [JobKey(kind, self.kube.namespace, name) for kind in kinds]
        with ThreadPoolExecutor(len(keys) + 2) as threads:
            asked_reports = threads.submit(
                self._reports, labelSelector=f"{JOB_NAME_LABEL}={label_value(name)}"
            )
            asked_events = threads.submit(self._events, name)
            jobs = list(threads.map(self.live_job, keys))
            reports, events = asked_reports.result(), asked_events.result()
            looks = [
                self._records(key, job, uid, reports, events) for key, job in zip(keys, jobs, strict=True)
            ]
            found = [each for each in looks if each.job] or [each for each in looks if each.uid]
            if with_pods:  # Pods may be all that is left of a job.
                looks = list(threads.map(partial(self._with_pods, live=jobs), found or looks))
                found = [each for each in looks if each.uid or each.pods]
        if len(found) > 1:
            names = " or ".join(f"{each.kind.lower()}/{each.name}" for each in found)
            raise InputError(f"jobs of several kinds are named {name}; ask for {names}")
        records = (found or looks)[0]
        self._kinds_in_use = {records.kind}
        return replace(records, notes=(*self.notes, *_enabling_hint(records)))

    def _records(
        self, key: JobKey, job: Job | None, uid: str | None, reports: list[Report], events: list[Json]
    ) -> JobRecords:
        reports = [report for report in reports if report.kind == key.kind]
        events = [event for event in events if _event_kind(event) == key.kind]
        uid = uid or latest_uid(job, reports, events)
        return JobRecords(
            *key,
            job if job and job.uid == uid else None,
            report=next((report for report in reports if report.uid == uid), None),
            events=[event for event in events if event_uid(event) in (uid, None)],
            job_hidden=KINDS[key.kind].plural in self.forbidden,
        )

    def _with_pods(self, records: JobRecords, live: list[Job | None]) -> JobRecords:
        if not records.job and any(job and job.kind == records.kind for job in live):
            return records  # The name, and with it the pods, now belong to a later job.
        key = JobKey(records.kind, records.namespace, records.name)
        if key in self._refusals:
            return records
        size = records.job.size if records.job else 0
        return replace(records, pods=read_pods(partial(self._get, "pods"), key, size))

    def live_job(self, key: JobKey, uid: str | None = None) -> Job | None:
        kind = KINDS[key.kind]
        body = self._get(kind.plural, path_of(key))
        if body and (refusal := kind.refusal(body)):
            self._refusals[key] = refusal
        return (
            kind.read_job(body)
            if body and kind.covers(body) and uid in (None, body["metadata"]["uid"])
            else None
        )

    def known_job(self, wanted: JobName) -> JobRecords:
        """Like `job`, but it also takes a report's name, and raises CommandError if nothing is found."""
        records, name = self.job(wanted), wanted.name
        if records.job or records.report or (not records.job_hidden and (records.pods or records.events)):
            return records
        if records.job_hidden:
            raise CommandError(self._no_right(KINDS[records.kind].plural))
        if refusal := next(iter(self._refusals.values()), None):
            raise InputError(f"{name} is not protected: {refusal}")
        others = self.jobs()
        for other in others:
            if other.report and report_name(other.report) == name:
                return self.job(JobName(other.name, other.kind), other.uid, with_pods=other.exists)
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
        jobs = {
            body["metadata"]["uid"]: kind.read_job(body)
            for kind in KINDS.values()
            for body in self._list(kind.plural, kind.path(self._namespace))
            if kind.covers(body)
        }
        reports = {report.uid: report for report in self._reports()}
        keys = {uid: job.key for uid, job in jobs.items()} | {
            uid: each.job_key for uid, each in reports.items()
        }
        events: dict[str, list[Json]] = {}
        for event in () if self.has_reports else self._events():
            if uid := event_uid(event):
                events.setdefault(uid, []).append(event)
                subject = (event["metadata"]["namespace"], event["involvedObject"]["name"])
                keys[uid] = JobKey(_event_kind(event), *subject)
        self._kinds_in_use |= {key.kind for key in keys.values()}
        hidden = {kind.name: kind.plural for kind in KINDS.values() if kind.plural in self.forbidden}
        readable = {kind.plural for kind in KINDS.values()} - self.forbidden - self.missing
        if hidden and not readable and not self.has_reports:
            raise CommandError(self._no_right(" or ".join(hidden.values())))
        return [
            JobRecords(*key, jobs.get(uid), reports.get(uid), [], events.get(uid, []), key.kind in hidden)
            for uid, key in keys.items()
            if key.kind in KINDS  # a newer operator may report on kinds that these commands do not know
        ]

    @property
    def has_reports(self) -> bool:
        return _REPORTS not in self.forbidden | self.missing

    @property
    def notes(self) -> tuple[str, ...]:
        no_crd = [_NO_CRD] if _REPORTS in self.missing else []
        # Few users may read every kind of job, so a kind is named only if there is a sign of it.
        unused = {kind.plural for kind in KINDS.values() if kind.name not in self._kinds_in_use}
        return (*map(self._no_right, sorted(self.forbidden - unused)), *no_crd)

    def _no_right(self, plural: str) -> str:
        if self._namespace is None:
            return f"you may not list {plural} in all namespaces; name one with -n"
        ask = "ask your platform team for get and list on them, or name another namespace with -n"
        return f"you may not read {plural} in namespace {self._namespace}; {ask}"

    def _reports(self, **query: str) -> list[Report]:
        return readable_reports(self._list(_REPORTS, reports_path(self._namespace), **query))

    def _events(self, job: str | None = None) -> list[Json]:
        """Those of all kinds at once, because the API server reads every Event for each such request."""
        selector = f"source={NAME}" + (f",involvedObject.name={job}" if job else "")
        return self._list("events", self._path("events"), fieldSelector=selector)

    def _path(self, plural: str) -> str:
        return f"/api/v1/namespaces/{self._namespace}/{plural}" if self._namespace else f"/api/v1/{plural}"

    def _list(self, plural: str, path: str, **query: str) -> list[Json]:
        found: list[Json] = (self._get(plural, path, **query) or {}).get("items") or []
        return found

    def _get(self, plural: str, path: str, **query: str) -> Json | None:
        try:
            return self.kube.get(path, self._timeout, **query)
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            ignored()
            (self.forbidden if error.status == 403 else self.missing).add(plural)
            return None


def _event_kind(event: Json) -> str:
    kind: str = event["involvedObject"].get("kind", DEFAULT_KIND.name)
    return kind


def _enabling_hint(records: JobRecords) -> list[str]:
    if records.not_enabled:
        return [NOT_ENABLED]
    if not records.job or records.report or records.events or records.pods:
        return []
    # With no pods to look at, it is unknown whether the template, the namespace or the chart turns it on.
    settings, _ = resolve([records.job.annotations or {}], Settings())
    return [] if settings.enabled else [_NO_RECORD]
