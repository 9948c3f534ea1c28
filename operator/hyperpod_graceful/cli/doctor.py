"""`doctor`: proves that an installation works in a namespace, or says what to do."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

from hyperpod_graceful.cli.output import coloured, print_data
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.doctor import installation, real_pod
from hyperpod_graceful.doctor.dry_run import DryRun
from hyperpod_graceful.doctor.results import CheckFailed, CheckResult

Check = Callable[[], CheckResult | None]  # None: an earlier check has left it nothing to look at


def main(args: argparse.Namespace) -> int:
    kube = Kube.from_kubeconfig(args.context, args.namespace, args.kubeconfig)
    dry_run = DryRun(kube)
    checks: dict[str, Check] = {
        "Kubernetes": partial(installation.version, kube),
        "CRD": partial(installation.job_crds, kube),
        "reports": partial(installation.report_crd, kube),
        "webhook": partial(installation.replicas, kube),
        "certificate": partial(installation.certificate, kube),
        "injection": dry_run.injection,
        "sidecar": dry_run.sidecar,
        "kinds": dry_run.kinds,
        "settings": dry_run.settings,
    }
    if args.run:
        checks["run"] = partial(real_pod.run, kube, dry_run, args.timeout)

    results = {}
    for name, result in _run_checks(checks):
        results[name] = result
        if args.output == "text":
            _print(name, result)
    healthy = all(result.status != "fail" for result in results.values())
    if args.output != "text":
        found = [{"name": name, **asdict(result)} for name, result in results.items()]
        settings = [asdict(setting) for setting in dry_run.in_force]
        document = {"namespace": kube.namespace, "healthy": healthy, "checks": found, "settings": settings}
        print_data(document, args.output)
    return 0 if healthy else 1


def _run_checks(checks: dict[str, Check]) -> Iterator[tuple[str, CheckResult]]:
    for name, check in checks.items():
        try:
            result = check()
        except CheckFailed as error:
            result = error.result
        except ApiError as error:
            if error.status != 403:
                yield (
                    name,
                    CheckResult("fail", str(error), "check that `kubectl get pods` works in this context"),
                )
                return
            result = CheckResult("skip", f"you may not read this ({error})")
        if result:
            yield name, result


def _print(name: str, result: CheckResult) -> None:
    status = f"{'FAIL' if result.status == 'fail' else result.status:<5}"
    if result.status != "skip":
        status = coloured(status, {"ok": "green", "warn": "yellow", "fail": "red"}[result.status])
    print(f"{status} {name}: {result.detail}", flush=True)
    if result.fix:
        print(f"      Fix: {result.fix}")
