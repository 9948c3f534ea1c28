"""Runs small CPU jobs in your kubectl context, and prints a report. See docs/guides/acceptance.md."""

import argparse
import json
import signal
import sys
import time
from dataclasses import replace
from importlib.metadata import version

from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.model.names import NAME
from tools.acceptance.checks import CHECKS, KIND_OF_CHECK, Skipped
from tools.acceptance.jobs import CheckFailed, Target
from tools.acceptance.report import Result, render


def parse() -> tuple[Target, list[str]]:
    parser = argparse.ArgumentParser(prog="make acceptance", description=__doc__)
    parser.add_argument("--namespace", default="", help="where you may run jobs")
    parser.add_argument("--image", default="", help="has hyperpodrun, and Transformers for `preemption`")
    parser.add_argument("--claim", default="", help="a PersistentVolumeClaim that two pods can write")
    parser.add_argument("--queue", help="Kueue's queue (default: NAMESPACE-localqueue in hyperpod-ns-*)")
    parser.add_argument("--node-selector", metavar="KEY=VALUE", action="append", default=[])
    parser.add_argument("--drain-seconds", type=int, default=Target.drain_seconds, help="of the long drain")
    parser.add_argument("--timeout", type=float, default=Target.timeout, help="seconds for each wait")
    parser.add_argument("--only", choices=CHECKS, action="append", help="run just this check")
    args = parser.parse_args()
    if not args.namespace or not args.image:
        parser.error(
            "set NAMESPACE to where you may run jobs, and IMAGE to a training image with hyperpodrun"
        )
    if not all("=" in pair for pair in args.node_selector):
        parser.error("--node-selector takes KEY=VALUE")
    if args.queue is None:  # task governance refuses a job that names no queue
        args.queue = f"{args.namespace}-localqueue" if args.namespace.startswith("hyperpod-ns-") else ""
    selector = dict(pair.split("=", 1) for pair in args.node_selector)
    target = Target(
        args.namespace, args.image, args.claim, args.queue, selector, args.drain_seconds, args.timeout
    )
    return target, args.only or list(CHECKS)


def run(name: str, target: Target) -> Result:
    print(f"{name} ...", file=sys.stderr, flush=True)
    began = time.monotonic()
    target = replace(target, kind=KIND_OF_CHECK.get(name, HYPERPOD))
    try:
        target.kubectl("get", target.resource)
    except CheckFailed as failure:
        return Result(
            name, "skipped", f"it needs {target.kind.name}s, which you cannot list here: {failure}", 0
        )
    try:
        seen = CHECKS[name](target)
    except Skipped as why:
        return Result(name, "skipped", str(why), 0)
    except CheckFailed as failure:
        return Result(name, "FAIL", str(failure), time.monotonic() - began, failure.logs)
    return Result(name, "pass", seen, time.monotonic() - began)


def main() -> int:
    target, names = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running job is deleted
    try:
        target.kubectl("get", "pods")
        kubernetes = json.loads(target.kubectl("get", "--raw", "/version"))["gitVersion"]
    except CheckFailed as failure:
        print(
            f"make acceptance: cannot list pods in namespace {target.namespace}: {failure}", file=sys.stderr
        )
        return 2
    results = []
    try:
        for name in names:
            results.append(run(name, target))
    except KeyboardInterrupt:
        results += [Result(name, "skipped", "interrupted", 0) for name in names[len(results) :]]
        interrupted = True
    else:
        interrupted = False
    facts = {"Checks": version(NAME), "Kubernetes": kubernetes, "Kueue": "yes" if target.queue else "no"}
    print(render(facts, results))
    return 130 if interrupted else int(any(result.verdict == "FAIL" for result in results))


if __name__ == "__main__":
    sys.exit(main())
