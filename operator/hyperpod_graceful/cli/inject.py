"""`inject`: prints a manifest with its jobs' pod templates injected."""

import argparse
import hashlib
import json
import sys
from collections.abc import Iterator
from importlib.metadata import version

from hyperpod_graceful.cli.output import print_note
from hyperpod_graceful.injection import pod as injection
from hyperpod_graceful.kinds.kind import Template
from hyperpod_graceful.lint.annotations import check_annotations, readable
from hyperpod_graceful.manifests.manifest import JobEntry, Manifest, read_manifest
from hyperpod_graceful.manifests.rewrite import Replacement, rewrite
from hyperpod_graceful.manifests.source import read_source
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.fields import Path, field, mapping
from hyperpod_graceful.model.names import NAME, PREFIX
from hyperpod_graceful.model.settings import Settings, problems, resolve
from hyperpod_graceful.model.sidecar import SidecarSpec
from hyperpod_graceful.model.values import quoted

_SKIPS = {**injection.SKIPS, "not-enabled": f"{PREFIX}enabled turns it off"}


def main(args: argparse.Namespace) -> int:
    if args.image is not None and args.image.split() != [args.image]:
        raise InputError(f"--image {quoted(args.image)} is not the name of an image")
    sidecar = SidecarSpec(args.image or f"{NAME}:{version(NAME)}")
    manifest = read_manifest(read_source(args.file))
    if not manifest.jobs:
        raise InputError(manifest.no_jobs_message)

    replacements = [
        each for job in manifest.jobs for each in _inject_job(manifest, job, sidecar, args.namespace)
    ]
    output = manifest.source.encode(rewrite(manifest, replacements, args.output))
    if replacements and not args.image:
        note = "which is in no public registry: the cluster must be able to pull it. Name yours with --image"
        print_note(f"the sidecar's image is {sidecar.image}, {note}")
    sys.stdout.buffer.write(output)
    return 0


def _inject_job(
    manifest: Manifest, job: JobEntry, sidecar: SidecarSpec, namespace: str | None
) -> Iterator[Replacement]:
    def warn(path: Path, message: str) -> None:
        print_note(f"{manifest.source.name}:{manifest.line(job, path)}: {message}")

    run_id = _default_run_id(job, namespace)
    for finding in check_annotations(job.value, ()):
        warn(finding.path, finding.cause)
    templates = job.kind.templates(job.value)
    secret, favours_sigkill = _link_secret(run_id, templates), job.kind.favours_sigkill(job.value)
    if not templates:
        warn((), f"this {job.kind.name} is left as it is: it has no pod template, so it needs our webhook")
    for each in templates:
        template, path = each.body, each.path
        for finding in (*check_annotations(each.child, each.child_path), *check_annotations(template, path)):
            warn(finding.path, finding.cause)
        owners = (template, each.child, job.value)
        layers = [readable(field(owner, "metadata", "annotations")) for owner in owners]
        settings, warnings = resolve(layers, Settings(enabled=True))
        try:
            result = injection.inject(
                template,
                settings,
                sidecar,
                kind=job.kind,
                run_id=run_id,
                link_secret=secret,
                favours_sigkill=favours_sigkill,
            )
        except TypeError:  # the injection extends a few strings, which nothing has checked
            cause = "PYTHONPATH and the annotations of this template must be strings; put them in quotes"
            raise manifest.source.error(manifest.line(job, path), cause) from None
        if result.skipped:
            warn(path, f"this template is left as it is: {_SKIPS[result.skipped]}")
            continue
        told = {problem.message for layer in layers for problem in problems(layer)}
        for message in (*warnings, *result.warnings):
            if message not in told:
                warn(path, message)
        if settings.checkpoint and not (settings.run_id or run_id):
            raise manifest.source.error(
                manifest.line(job, ("metadata",)),
                f"this job has no name, so its pods could not find their checkpoints; set {PREFIX}run-id",
            )
        yield job, path, result.pod


def _link_secret(run_id: str | None, templates: list[Template]) -> str:
    """Only somebody who has the manifest knows this. A random secret would change the output at each run,
    and `kubectl apply` would then replace the job's pods or be refused."""
    text = json.dumps([run_id, [each.body for each in templates]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _default_run_id(job: JobEntry, namespace: str | None) -> str | None:
    """The webhook uses the job's UID, which a job in a file does not have yet."""
    metadata = mapping(job.value, "metadata")
    if not metadata.get("name"):
        return None
    return f"{metadata.get('namespace') or namespace or 'default'}/{metadata['name']}"
