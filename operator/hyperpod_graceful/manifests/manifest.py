"""A file's documents, and the jobs in them."""

from collections.abc import Iterator
from dataclasses import dataclass

from hyperpod_graceful.kinds import KINDS, kind_of
from hyperpod_graceful.kinds.kind import Kind
from hyperpod_graceful.manifests.placeholders import UNRENDERED, placeholders
from hyperpod_graceful.manifests.shape import shape_problems
from hyperpod_graceful.manifests.source import Source
from hyperpod_graceful.manifests.syntax import explain, json_spans
from hyperpod_graceful.manifests.tree import Node, parse
from hyperpod_graceful.model.fields import Path, field, items
from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.values import quoted


@dataclass(frozen=True)
class JobEntry:
    """A job, and its place in a file."""

    kind: Kind
    value: Json
    document: Node
    path: Path  # within the document, which may be a List


@dataclass(frozen=True)
class Manifest:
    source: Source
    documents: list[Node]
    jobs: list[JobEntry]
    is_json: bool

    @property
    def no_jobs_message(self) -> str:
        *most, last = KINDS
        message = f"{self.source.name}: there is no {', '.join(most)} or {last} in it"
        objects = (each.value for each in self.documents if str(field(each.value, "kind")) in KINDS)
        refusal = next(filter(None, (KINDS[each["kind"]].refusal(each) for each in objects)), None)
        return f"{message} that we protect; {refusal}" if refusal else message

    @property
    def placeholder_notes(self) -> list[str]:
        """A line for each job that was read although it still has variables to fill in."""
        firsts = [(job, next(placeholders(job.value), None)) for job in self.jobs]
        note = "this job has placeholders, so what depends on them is not checked; envsubst fills them in"
        return [f"{self.source.name}:{self.line(job, first[0])}: {note}" for job, first in firsts if first]

    def line(self, job: JobEntry, path: Path) -> int:
        return self.source.line_at(job.document.offset_of((*job.path, *path)))


def read_manifest(source: Source) -> Manifest:
    """Raises InputError, with the line, for text that does not parse and for a job that is broken."""
    spans = json_spans(source)
    documents = [node for span in spans or [(0, len(source.text))] for node in parse(source, *span)]
    for document in documents:
        if not isinstance(document.value, dict | list | None):
            raise explain(source, document.start, "this is plain text, not a Kubernetes object")
    jobs = [job for document in documents for job in _jobs(document.value, document, ())]
    manifest = Manifest(source, documents, jobs, is_json=bool(spans))
    for job in jobs:
        if problem := next(_problems(job.kind, job.value), None):
            raise source.error(manifest.line(job, problem[0]), problem[1])
    return manifest


def _jobs(value: object, document: Node, path: Path) -> Iterator[JobEntry]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _jobs(item, document, (*path, index))
    elif str(field(value, "kind")).endswith("List"):
        yield from _jobs(items(value, "items"), document, (*path, "items"))
    elif isinstance(value, dict) and (kind := kind_of(value)):
        yield JobEntry(kind, value, document, path)


def _problems(kind: Kind, job: Json) -> Iterator[tuple[Path, str]]:
    if job.get("kind") != kind.name:
        yield ("kind",), f"kind must be exactly {kind.name}, not {quoted(job.get('kind', ''))}"
    unfilled = dict(placeholders(job))
    # A HyperPodPyTorchJob with an unexpanded variable is refused, because scripts rely on that exit code.
    yield from ((path, why) for path, why in unfilled.items() if kind.has_agent or why == UNRENDERED)
    yield from ((path, unfilled.get(path, why)) for path, why in shape_problems(kind, job))
