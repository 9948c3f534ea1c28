"""The agent's link to the parent: its questions, and how it ends when it is told to."""

import atexit
import os
import signal
from collections.abc import Callable

from ... import console, log, waiting
from ...protocol.launcher_link import Leave
from ..link import ParentLink
from . import messages
from .messages import Go

_API_SECONDS = 5.0  # A parent that is frozen must not freeze the agent's API.


class AgentLink:
    def __init__(self) -> None:
        self.is_loading = True
        self.terminating = False
        self.next_start = messages.StartRequest()
        self.closers: list[Callable[[], object]] = []  # They stop the API server and flush the workers' logs.
        self.on_drain: Callable[[], object] = lambda: None
        self._parent = ParentLink(self._on_order, *messages.ORDERS)

    @property
    def is_open(self) -> bool:
        return self._parent.is_open

    def open(self) -> None:
        with log.suppress(OSError, ValueError):  # Only the main thread can set a signal's handler.
            self._parent.open("hyperpod")
            for number in (signal.SIGTERM, signal.SIGINT) if self.is_open else ():
                signal.signal(number, lambda number, _: self.terminate(signal.Signals(number).name))
            os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def ask(self, question: object) -> Go:
        """The answer waits for the end of a drain, and never comes once the pod is terminating."""
        return self._parent.ask(question, Go())

    def tell(self, message: object) -> Go:
        """Returns when the parent has taken note."""
        log.debug("the agent tells the parent %s", message)
        return self._parent.ask(message, Go(), _API_SECONDS)

    def terminate(self, cause: str) -> None:
        self.terminating = True
        self.tell(messages.Terminated(cause))

    def _on_order(self, order: object) -> None:
        match order:
            case messages.Terminating():
                self.terminating = True
            case messages.Draining():
                self.on_drain()
            case messages.Close():
                self.terminating = True
                waiting.within(order.seconds, *self.closers)
                waiting.within(0.5, atexit._run_exitfuncs)
                console.say_last(order.line, 0.5)
                self.tell(messages.Closed())
            case Leave():
                # Python's own exit would wait for the held threads, and spend half a second unloading torch.
                os._exit(128 + signal.SIGTERM)
