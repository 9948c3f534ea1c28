"""`check`: prints the mistakes in job manifests."""

import argparse
import json
import sys
from collections.abc import Iterator

from hyperpod_graceful.cli.manifests.manifest import Manifest, read_manifest
from hyperpod_graceful.cli.manifests.source import read_source
from hyperpod_graceful.lint import check_job
from hyperpod_graceful.lint.finding import path_text
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.fields import field
from hyperpod_graceful.model.names import JOB_KIND, NAME, Json
from hyperpod_graceful.model.settings import Settings

# A file does not show whether its namespace or the chart turns the drain on, so take it that they do.
_DEFAULTS = Settings(enabled=True)


def main(args: argparse.Namespace) -> int:
    manifests, unreadable = [], False
    for file in dict.fromkeys(args.files):
        try:
            manifests.append(read_manifest(read_source(file)))
        except InputError as error:  # the other files are still worth checking
            print(f"{NAME}: {error}", file=sys.stderr)
            unreadable = True
    for manifest in manifests:
        if not manifest.jobs:
            print(f"{NAME}: {manifest.source.name}: there is no {JOB_KIND} in it", file=sys.stderr)
    jobs = sum(len(manifest.jobs) for manifest in manifests)
    if not jobs:
        return 2

    findings = [finding for manifest in manifests for finding in _findings(manifest)]
    errors = sum(finding["level"] == "error" for finding in findings)
    report = {"jobs": jobs, "errors": errors, "warnings": len(findings) - errors, "findings": findings}
    print(json.dumps(report, indent=2) if args.output == "json" else _text(report))
    return 2 if unreadable else 1 if errors else 0


def _findings(manifest: Manifest) -> Iterator[Json]:
    for job in manifest.jobs:
        name = field(job.value, "metadata", "name") or field(job.value, "metadata", "generateName") or ""
        for finding in check_job(job.value, defaults=_DEFAULTS):
            yield {
                "file": manifest.source.name,
                "line": manifest.line(job, finding.path),
                "job": str(name),
                "path": path_text(finding.path),
                "code": finding.code,
                "level": finding.level,
                "cause": finding.cause,
                "fix": finding.fix,
            }


def _text(report: Json) -> str:
    lines = [
        "{file}:{line}: {level} {code}: {cause}\n  fix: {fix}".format(**item) for item in report["findings"]
    ]
    jobs, errors, warnings = (_counted(report[f"{noun}s"], noun) for noun in ("job", "error", "warning"))
    return "\n".join([*lines, f"{jobs} checked: {errors}, {warnings}"])


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
