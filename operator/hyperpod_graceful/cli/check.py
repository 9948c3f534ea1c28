"""`check`: prints the mistakes in job manifests and batch scripts."""

import argparse
from collections.abc import Iterator

from hyperpod_graceful.cli import slurm_check
from hyperpod_graceful.cli.output import coloured, counted, print_data, print_note
from hyperpod_graceful.kinds import DEFAULT_KIND
from hyperpod_graceful.lint import check_job
from hyperpod_graceful.manifests.manifest import Manifest, read_manifest
from hyperpod_graceful.manifests.source import decode, read_bytes
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.fields import field
from hyperpod_graceful.model.findings import path_text
from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.settings import Settings


def main(args: argparse.Namespace) -> int:
    manifests, scripts, unreadable = [], [], False
    for file in dict.fromkeys(args.files):
        try:
            name, data = read_bytes(file)
            script = decode(name, data, errors="replace")  # sbatch takes any bytes.
            if slurm_check.is_script(script):
                scripts.append(script)
            else:
                manifests.append(read_manifest(decode(name, data)))
        except InputError as error:  # the other files are still worth checking
            print_note(str(error))
            unreadable = True
    for manifest in manifests:
        if not manifest.jobs:
            print_note(manifest.no_jobs_message)
        for note in manifest.placeholder_notes:
            print_note(note)
    jobs = len(scripts) + sum(len(manifest.jobs) for manifest in manifests)
    if not jobs:
        return 2

    findings = [finding for manifest in manifests for finding in _findings(manifest)]
    findings += slurm_check.findings(scripts)
    errors = sum(finding["level"] == "error" for finding in findings)
    report = {"jobs": jobs, "errors": errors, "warnings": len(findings) - errors, "findings": findings}
    if args.output == "text":
        _print_text(report)
    else:
        print_data(report, args.output)
    return 2 if unreadable else 1 if errors else 0


def _findings(manifest: Manifest) -> Iterator[Json]:
    for job in manifest.jobs:
        name = field(job.value, "metadata", "name") or field(job.value, "metadata", "generateName") or ""
        # A file does not show its namespace, whose `enabled` usually means only the default kind.
        for finding in check_job(job.value, defaults=Settings(enabled=job.kind is DEFAULT_KIND)):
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


def _print_text(report: Json) -> None:
    for finding in report["findings"]:
        level = coloured(finding["level"], "red" if finding["level"] == "error" else "yellow")
        print("{file}:{line}: {0} {code}: {cause}\n  fix: {fix}".format(level, **finding))
    jobs, errors, warnings = (counted(report[f"{noun}s"], noun) for noun in ("job", "error", "warning"))
    print(f"{jobs} checked: {errors}, {warnings}")
