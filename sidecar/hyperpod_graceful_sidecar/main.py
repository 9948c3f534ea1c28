"""Starts the sidecar. The kubelet sends it SIGTERM only once the trainer has gone, so it leaves last."""

import os
import signal
import time

from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import pod_files
from hyperpod_graceful_sidecar.timeline import note


def main(_args: object = None) -> int:
    # Before the slow imports, so that it can leave at any moment.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, leave)
    started = time.monotonic()
    folder = os.environ.get(variables.STATE, pod_files.POD_STATE)
    if os.path.isdir(os.path.join(os.path.dirname(folder), "patch")):
        note("started", "the patch is in place")
    else:
        note("warning", "the patch was not delivered, so the job runs as stock")

    from hyperpod_graceful_sidecar import service

    service.run(folder, os.environ, started)
    return 0


def leave(*_: object) -> None:
    note("leaving", "told to stop")
    os._exit(0)  # Nothing is buffered, and the pod is waiting for us.
