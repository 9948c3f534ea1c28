"""All that the patch knows of torch's elastic launcher (2.4 and newer)."""

import argparse
import functools
import importlib
import io
import signal
import threading
from typing import Any, TextIO

from ..core.history import Worker
from ..processes.reaper import Poll
from ..supervisor import Supervisor
from .hooks import Hooks, Original


def hook(hooks: Hooks, supervisor: Supervisor) -> None:
    api = importlib.import_module("torch.distributed.elastic.multiprocessing.api")
    tail_log = importlib.import_module("torch.distributed.elastic.multiprocessing.tail_log")
    tails: list[Any] = []

    def on_signal(original: Original, number: int, frame: object) -> None:
        # torch installs this handler whenever it starts workers.
        if number in (signal.SIGTERM, signal.SIGINT):
            supervisor.on_signal(number)
        elif not supervisor.terminating:
            original(number, frame)

    def start_tail(original: Original, tail: Any) -> Any:
        if not tails:
            supervisor.closers.append(lambda: _stop_tails(tails))
        tails[:] = [*(older for older in tails if not older.stopped()), tail]
        return original(tail)

    _check_contexts(hooks, api)
    _check_argparse(hooks)
    hooks.require(tail_log.TailLog, "stopped")
    hooks.require(tail_log.TailLog, "stop")
    hooks.around(api, "_terminate_process_handler", on_signal)
    hooks.around(tail_log.TailLog, "start", start_tail, "tail_logfile")
    hooks.around(tail_log, "tail_logfile", _tail_to_the_end)
    hooks.assign(importlib.import_module("torch.distributed.run"), "ArgumentParser", _YieldingParser)


def _check_contexts(hooks: Hooks, api: Any) -> None:
    """Checks what `follow` uses, because it runs at /start, when it is too late to step aside."""
    agent_api = importlib.import_module("torch.distributed.elastic.agent.server.api")
    hooks.require(agent_api, "RunResult")
    hooks.require(hooks.require(agent_api, "WorkerState"), "HEALTHY")
    hooks.require(api.PContext, "start", "_terminate_process_handler")
    hooks.require(api.SubprocessContext, "__init__", "subprocess_handlers")
    hooks.require(api.SubprocessHandler, "__init__", "proc")
    hooks.require(api.SubprocessHandler, "close", "death_sig")
    hooks.require(api.MultiprocessContext, "__init__", "_worker_finished_event", "_pc")
    hooks.require(api.MultiprocessContext, "_close", "death_sig", "processes")


def _check_argparse(hooks: Hooks) -> None:
    hooks.require(argparse.ArgumentParser, "_remove_action")
    hooks.require(argparse.ArgumentParser, "__init__", "_optionals")
    hooks.require(argparse._ArgumentGroup, "__init__", "_group_actions", "_option_string_actions")


def healthy_result() -> Any:
    api = importlib.import_module("torch.distributed.elastic.agent.server.api")
    return api.RunResult(state=api.WorkerState.HEALTHY)


def follow(context: Any, pids: dict[int, int], supervisor: Supervisor) -> dict[Worker, Poll]:
    """Routes the agent's signals to its new workers through the supervisor, and says how to poll each."""
    is_subprocess = hasattr(context, "subprocess_handlers")  # --run-path uses multiprocessing
    streams = [getattr(context, name, {}) for name in ("stdouts", "stderrs")]
    workers = [
        Worker(local_rank, pid, tuple(filter(None, (paths.get(local_rank) for paths in streams))))
        for local_rank, pid in sorted(pids.items())
    ]

    def gate(close: Original, signalled: list[Worker]) -> Original:
        def gated(death_sig: int | None = None, **kwargs: Any) -> Any:
            supervisor.before_signal(signalled, death_sig or signal.SIGTERM)
            if is_subprocess and supervisor.workers.reaper.spare(signalled[0]):
                return None
            return close(death_sig=death_sig, **kwargs)

        return gated

    def poll_function(worker: Worker) -> Any:
        if worker.signals:  # the worker waits for this event before it exits, and the agent is held
            context._worker_finished_event.set()
        return context._pc.processes[worker.local_rank].exitcode

    if not is_subprocess:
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
        kwargs.update(dst=tail.lines, finished=tail, interval_sec=0)
    return original(*args, **kwargs)


class _CarefulTail(io.RawIOBase):
    """Stands in for a tail's destination and for the event that ends it, so that no line is lost."""

    _lock = threading.Lock()  # every rank has a thread, and a text stream is not thread-safe

    def __init__(self, stream: TextIO, finished: threading.Event, interval: float) -> None:
        self._stream, self._finished, self._interval = stream, finished, interval
        self._ending = False
        # The wrapper gathers whole lines in C, so that the lock is taken once for many.
        self.lines = io.TextIOWrapper(self, "utf-8", "replace", newline="")  # type: ignore[type-var]

    def writable(self) -> bool:
        return True

    def write(self, lines: Any) -> int:
        with self._lock:
            self._stream.write(str(lines, "utf-8"))
        return len(lines)

    def is_set(self) -> bool:
        """torch stops tailing when this returns True. It answers one call late, so that torch reads
        the file once more after the worker has exited."""
        self.lines.flush()
        with self._lock:
            self._stream.flush()  # otherwise SIGKILL would take the buffer with it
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
