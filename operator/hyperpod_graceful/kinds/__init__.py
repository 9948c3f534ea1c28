"""The kinds of job that we protect. To add one, subclass `Kind` in a new file and list it in `KINDS`."""

from hyperpod_graceful.kinds.batch_job import BATCH_JOB
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.kinds.job_set import JOB_SET
from hyperpod_graceful.kinds.kind import Kind
from hyperpod_graceful.kinds.pytorch_job import PYTORCH_JOB
from hyperpod_graceful.kinds.train_job import TRAIN_JOB
from hyperpod_graceful.model.jobs import JobKey
from hyperpod_graceful.model.names import Json

# A pod belongs to the first kind that claims it, so a kind stands before those whose objects it creates.
KINDS: dict[str, Kind] = {kind.name: kind for kind in (HYPERPOD, PYTORCH_JOB, TRAIN_JOB, JOB_SET, BATCH_JOB)}
DEFAULT_KIND: Kind = HYPERPOD


def kind_of(body: object) -> Kind | None:
    """The kind of a job that comes from a file or from the API server, or None for any other object."""
    return next((kind for kind in KINDS.values() if kind.claims(body)), None)


def job_of(pod: Json) -> JobKey | None:
    """The job that a pod trains for. A pod that is being admitted may have no namespace yet."""
    for kind in KINDS.values():
        if name := kind.job_name(pod):
            return JobKey(kind.name, pod["metadata"].get("namespace", ""), name)
    return None


def path_of(job: JobKey) -> str:
    return KINDS[job.kind].path(job.namespace, job.name)
