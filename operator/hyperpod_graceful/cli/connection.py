"""Connects a command to the cluster, and keeps it there through API server restarts and expired tokens."""

import argparse
import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from hyperpod_graceful.cli.output import print_note
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.model.errors import CommandError, InputError, TimedOut
from hyperpod_graceful.model.values import quoted
from hyperpod_graceful.status.lookup import Lookup
from hyperpod_graceful_patch.log import ignored, suppress

T = TypeVar("T")

PERIOD = 2.0
_SHORTEST_REQUEST, _LONGEST_REQUEST = 2.0, 60.0


def connect(args: argparse.Namespace) -> Kube:
    kube = Kube.from_kubeconfig(args.context, args.namespace, args.kubeconfig)
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", kube.namespace):
        raise InputError(f"{quoted(kube.namespace)} is not the name of a namespace")
    return kube


def explained(error: ApiError) -> str:
    if error.status == 401:
        return f"the API server refuses your credentials ({error}); log in again"
    return f"{error}; check that `kubectl get pods` works in this context"


@contextlib.contextmanager
def api_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise CommandError(explained(error)) from None


class Poller:
    """Polls and does not watch: a poll has no state to lose, and needs no right beyond get and list."""

    def __init__(self, args: argparse.Namespace, timeout: float | None, timed_out: str = "") -> None:
        self.kube = connect(args)
        self._args, self._timed_out = args, timed_out
        self._deadline = time.monotonic() + (timeout or math.inf)

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._deadline

    def read(self, look: Callable[[Lookup], T]) -> T:
        """Repeats `look` until the API server answers it. Raises TimedOut."""
        told = False
        while True:
            timeout = min(max(self._deadline - time.monotonic(), _SHORTEST_REQUEST), _LONGEST_REQUEST)
            try:
                return look(Lookup(self.kube, timeout))
            except ApiError as error:
                ignored()
                if not error.transient:
                    raise CommandError(explained(error)) from None
                if not told:
                    print_note(f"{explained(error)}. Trying again")
                    told = True
                self.pause(error.retry_after)
                if error.status == 401:  # a new login may have put another token in the kubeconfig
                    with suppress(InputError):
                        self.kube = connect(self._args)

    def pause(self, at_least: float = 0) -> None:
        """Raises TimedOut."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimedOut(self._timed_out)
        time.sleep(min(max(PERIOD, at_least), left))
