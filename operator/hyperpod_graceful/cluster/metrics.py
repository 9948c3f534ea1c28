"""The operator's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

from hyperpod_graceful.model.endings import OUTCOMES, UNKNOWN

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

# Only the replica that writes the reports moves these, by as much as it adds to a report.
gpu_seconds = Counter(f"{_PREFIX}_gpu_seconds", "GPUs held, times seconds", ["namespace", "phase"])
preemptions = Counter(f"{_PREFIX}_preemptions", "Attempts that were cut short", ["namespace", "checkpoint"])
kept_seconds = Counter(f"{_PREFIX}_kept_seconds", "Training that a drain's checkpoint kept", ["namespace"])
released_jobs = Counter(f"{_PREFIX}_released_jobs", "Jobs deleted to free their GPUs", ["namespace"])
unprotected_jobs = Gauge(f"{_PREFIX}_unprotected_jobs", "Running jobs that would lose work", ["namespace"])

# A series must exist at zero, or increase() misses its first step.
for _outcome in (*OUTCOMES, UNKNOWN):
    outcomes.labels(_outcome)
