"""Starts the sidecar. The kubelet sends it SIGTERM only once the trainer has gone, so it leaves last."""

import os
import signal
import time

from hyperpod_graceful_patch import protocol, waiting
from hyperpod_graceful_sidecar.timeline import note

_DELIVERY_SECONDS = 5


def main(_args: object = None) -> int:
    # At once, because PID 1 ignores a signal that it has no handler for.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, leave)
    folder = os.environ.get(protocol.STATE, protocol.POD_STATE)
    # The trainer waits for the postStart hook, which shares our small CPU limit: let it go first.
    patch = os.path.join(os.path.dirname(folder), "patch")
    if waiting.until(lambda: os.path.isdir(patch), time.monotonic() + _DELIVERY_SECONDS, 0.05):
        note("started", "the patch is in place")
    else:
        note("warning", "the patch was not delivered, so the job runs as stock")

    from hyperpod_graceful_sidecar import service

    service.run(folder, os.environ)
    return 0


def leave(*_: object) -> None:
    note("leaving", "told to stop")
    os._exit(0)  # nothing is buffered, and the pod is waiting for us
