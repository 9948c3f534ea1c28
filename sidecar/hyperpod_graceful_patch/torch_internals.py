"""All that the patch knows of torch's elastic launcher (2.4 and newer)."""

import argparse
import functools
import importlib
import signal
import threading
from typing import Any, TextIO

from .crew import Poll
from .history import Worker
from .hooking import Hooks, Original
from .supervisor import Supervisor


def hook(hooks: Hooks, supervisor: Supervisor) -> None:
    api = importlib.import_module("torch.distributed.elastic.multiprocessing.api")
    tail_log = importlib.import_module("torch.distributed.elastic.multiprocessing.tail_log")
    tails: list[Any] = []

    def on_signal(original: Original, number: int, frame: object) -> None:
        # torch installs this handler whenever it starts workers.
        if number in (signal.SIGTERM, signal.SIGINT):
            supervisor.on_signal(number)
        elif supervisor.cause is None:
            original(number, frame)

    def start_tail(original: Original, tail: Any) -> Any:
        if not tails:
            supervisor.closers.append(lambda: _stop_tails(tails))
        tails[:] = [*(older for older in tails if not older.stopped()), tail]
        return original(tail)

    hooks.require(api.PContext, "start", "_terminate_process_handler")
    hooks.require(api.SubprocessContext, "__init__", "subprocess_handlers")
    hooks.require(tail_log.TailLog, "stopped")
    hooks.around(api, "_terminate_process_handler", on_signal)
    hooks.around(tail_log.TailLog, "start", start_tail, "tail_logfile")
    hooks.around(tail_log, "tail_logfile", _tail_to_the_end)
    hooks.assign(importlib.import_module("torch.distributed.run"), "ArgumentParser", _YieldingParser)


def follow(context: Any, workers: list[Worker], supervisor: Supervisor) -> dict[Worker, Poll]:
    """Routes the agent's signals to these workers through the supervisor, and says how to poll each."""

    def gate(close: Original, signalled: list[Worker]) -> Original:
        def gated(death_sig: int | None = None, **kwargs: Any) -> Any:
            supervisor.before_signal(signalled, death_sig or signal.SIGTERM)
            return close(death_sig=death_sig, **kwargs)

        return gated

    def poll_function(worker: Worker) -> Any:
        if worker.signals:  # it waits for leave to exit, which the agent is not there to give
            context._worker_finished_event.set()
        return context._pc.processes[worker.local_rank].exitcode

    if not hasattr(context, "subprocess_handlers"):  # --run-path uses multiprocessing
        context._close = gate(context._close, workers)
        return {worker: functools.partial(poll_function, worker) for worker in workers}
    handlers = {worker: context.subprocess_handlers[worker.local_rank] for worker in workers}
    for worker, handler in handlers.items():
        handler.close = gate(handler.close, [worker])
    return {worker: handler.proc.poll for worker, handler in handlers.items()}


def _stop_tails(tails: list[Any]) -> None:
    for tail in tails:
        tail.stop()


def _tail_to_the_end(original: Original, *args: Any, **kwargs: Any) -> Any:
    if {"dst", "finished", "interval_sec"} <= kwargs.keys():
        tail = _CarefulTail(kwargs["dst"], kwargs["finished"], kwargs["interval_sec"])
        kwargs.update(dst=tail, finished=tail, interval_sec=0)
    return original(*args, **kwargs)


class _CarefulTail:
    """Stands in for a tail's destination and for the event that ends it, so that no line is lost."""

    _lock = threading.Lock()  # every rank has a thread, and a text stream is not thread-safe

    def __init__(self, stream: TextIO, finished: threading.Event, interval: float) -> None:
        self._stream, self._finished, self._interval = stream, finished, interval
        self._ending = False

    def write(self, line: str) -> None:
        with self._lock:
            self._stream.write(line)

    def is_set(self) -> bool:
        """torch asks when a read found nothing. Lines may have come since, so yes is one read late."""
        with self._lock:
            self._stream.flush()  # or SIGKILL would take the buffer with it
        ending, self._ending = self._ending, self._finished.wait(self._interval)
        return ending


class _YieldingParser(argparse.ArgumentParser):
    """Lets the agent's option replace torch's of the same name: --shutdown-timeout, since torch 2.12."""

    def add_argument(self, *names: Any, **kwargs: Any) -> argparse.Action:
        for older in {self._option_string_actions.get(name) for name in names}:
            if older is not None:
                self._remove_action(older)
                self._optionals._group_actions[:] = [a for a in self._optionals._group_actions if a != older]
                for name in older.option_strings:
                    del self._option_string_actions[name]
        return super().add_argument(*names, **kwargs)
