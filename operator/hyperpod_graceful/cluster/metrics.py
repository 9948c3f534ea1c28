"""The operator's Prometheus metrics."""

import time
from collections.abc import Container, Mapping

from prometheus_client import Counter, Gauge, Histogram

from hyperpod_graceful.model.endings import OUTCOMES, UNKNOWN
from hyperpod_graceful.model.reports import PHASES

_PREFIX = "hyperpod_graceful"

outcomes = Counter(f"{_PREFIX}_outcomes", "Training containers that ended", ["outcome"])
drain_seconds = Histogram(
    f"{_PREFIX}_drain_seconds",
    "From the request to terminate to the outcome",
    buckets=(0.5, 1, 5, 10, 25, 60, 120, 300, 600, 1800, 3600),
)
injections = Counter(f"{_PREFIX}_injections", "Pods injected")
skips = Counter(f"{_PREFIX}_skips", "Pods admitted unchanged", ["reason"])
missed = Counter(f"{_PREFIX}_missed_pods", "Pods that should have been injected and were not")
admission_seconds = Histogram(f"{_PREFIX}_admission_seconds", "Time to answer for a pod")
certificate_expiry = Gauge(f"{_PREFIX}_certificate_expiry_timestamp_seconds", "Of the one being served")

# Only the replica that writes the reports changes these metrics, by as much as it adds to a report.
gpu_seconds = Counter(f"{_PREFIX}_gpu_seconds", "GPUs held, times seconds", ["namespace", "phase"])
preemptions = Counter(f"{_PREFIX}_preemptions", "Attempts that were cut short", ["namespace", "checkpoint"])
kept_seconds = Counter(f"{_PREFIX}_kept_seconds", "Training that a drain's checkpoint kept", ["namespace"])
lost_gpu_seconds = Counter(f"{_PREFIX}_lost_gpu_seconds", "Work that no checkpoint kept", ["namespace"])
saving_gpu_seconds = Counter(f"{_PREFIX}_saving_gpu_seconds", "Spent writing checkpoints", ["namespace"])
released_jobs = Counter(f"{_PREFIX}_released_jobs", "Jobs deleted to free their GPUs", ["namespace"])
unprotected_jobs = Gauge(f"{_PREFIX}_unprotected_jobs", "Running jobs that would lose work", ["namespace"])

# A series must exist at zero, or increase() misses its first step.
for _outcome in (*OUTCOMES, UNKNOWN):
    outcomes.labels(_outcome)

_SERIES: list[tuple[Counter | Gauge, tuple[str, ...]]] = [
    *((gpu_seconds, (phase,)) for phase in PHASES),
    *((preemptions, (saved,)) for saved in ("true", "false")),
    *((metric, ()) for metric in (kept_seconds, released_jobs, unprotected_jobs)),
    *((metric, ()) for metric in (lost_gpu_seconds, saving_gpu_seconds)),
]
_LINGER_SECONDS = 600.0  # so that a deleted namespace's last values are scraped
_namespaces: dict[str, float] = {}  # those that have series, with when each was last known to exist


def open_namespace(name: str) -> None:
    if name not in _namespaces:
        for metric, labels in _SERIES:
            metric.labels(name, *labels)
    _namespaces[name] = time.monotonic()


def close_namespaces_except(existing: Container[str]) -> None:
    for name, known_at in list(_namespaces.items()):
        if name in existing:
            _namespaces[name] = time.monotonic()
        elif time.monotonic() - known_at > _LINGER_SECONDS:
            del _namespaces[name]
            for metric, labels in _SERIES:
                metric.remove(name, *labels)


def set_unprotected(counts: Mapping[str, int]) -> None:
    for name in _namespaces:
        unprotected_jobs.labels(name).set(counts.get(name, 0))
