"""Runs a command, or a shell, beside a test cluster with the chart installed and the stand-in running.

Usage: python -m tools.sandbox [--kind] [--or-skip] [--released=VERSION] [--frameworks] [--tests] [COMMAND]
With --or-skip the command runs even if no cluster can start, with the reason in NO_SANDBOX.
With --released that release is installed in place of the working tree, and named in $RELEASED_VERSION.
With --frameworks the node also has $FRAMEWORKS_IMAGE, a training image with Transformers and Lightning.
With --tests, what the cluster tests download is fetched first, because the sandbox has no route out.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from tools import debian, images, wheels
from tools.sandbox import cluster, kind, local


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    for flag in ("--kind", "--or-skip", "--frameworks", "--tests", "--inside"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--released", choices=images.RELEASED)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    command = args.command or ["bash"]
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command; we clean up after it
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    if args.inside:
        return inside(command, args.released)

    backend = kind if args.kind or (local.obstacle() and not kind.obstacle()) else local
    if backend.obstacle():
        why = f"no test cluster can start: on kind, {kind.obstacle()}"
        why += "" if args.kind else f"; without it, {local.obstacle()}"
        print(why, file=sys.stderr)
        return (
            subprocess.run(command, env={**os.environ, "NO_SANDBOX": why}).returncode if args.or_skip else 2
        )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environ = {**os.environ, "PATH": path, "TRAINING_IMAGE": images.TRAINING, "SANDBOX": "1"}
    if args.released:
        environ["RELEASED_VERSION"] = args.released
    if args.frameworks:
        environ["FRAMEWORKS_IMAGE"] = images.FRAMEWORKS
    if args.tests:
        wheels.agent()
        debian.prometheus()
    again = [sys.executable, "-m", "tools.sandbox", "--inside", *sys.argv[1:]]
    code: int = backend.run(again, environ, images.Extras(args.released, args.frameworks))
    return code


def inside(command: list[str], released: str | None) -> int:
    node = cluster.get("nodes")["items"][0]["metadata"]["name"]
    gpus = '{"status": {"capacity": {"nvidia.com/gpu": "8"}}}'
    cluster.kubectl("patch", "node", node, "--subresource=status", "--patch", gpus)
    cluster.install_crd()
    if released:
        cluster.install_release(released)
    else:
        cluster.install_chart()
    stand_in = subprocess.Popen([sys.executable, "-m", "tools.stand_in"], start_new_session=True)
    try:
        code = subprocess.run(command).returncode
        return code if code >= 0 else 128 - code
    finally:
        stand_in.kill()


sys.exit(main())
