"""`doctor`: proves that an installation works in a namespace, or says what to do."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

from hyperpod_graceful.cli.output import print_checks, print_data
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.doctor import installation, real_pod
from hyperpod_graceful.doctor.dry_run import DryRun
from hyperpod_graceful.model.check_results import CheckFailed, CheckResult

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

    found = print_checks(_run_checks(checks), args.output)
    healthy = all(each["status"] != "fail" for each in found)
    if args.output != "text":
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
