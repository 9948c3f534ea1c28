"""All that the patch knows of torch's elastic launcher (2.4 and newer)."""

import argparse
import functools
import importlib
import signal
from typing import Any

from ...core.worker import Worker
from ...supervisor.workers import Poll
from ..hooks import Hooks, Original
from . import tail
from .host import HyperPodHost


def hook(hooks: Hooks, host: HyperPodHost) -> None:
    api = importlib.import_module("torch.distributed.elastic.multiprocessing.api")
    tail_log = importlib.import_module("torch.distributed.elastic.multiprocessing.tail_log")
    tails: list[Any] = []

    def on_signal(original: Original, number: int, frame: object) -> None:
        # torch installs this handler whenever it starts workers.
        if number in (signal.SIGTERM, signal.SIGINT):
            host.supervisor.on_signal(number)
        elif not host.supervisor.terminating:
            original(number, frame)

    def start_tail(original: Original, new: Any) -> Any:
        if not tails:
            host.closers.append(lambda: [each.stop() for each in tails])
        tails[:] = [*(older for older in tails if not older.stopped()), new]
        return original(new)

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


def follow(context: Any, pids: dict[int, int], host: HyperPodHost) -> dict[Worker, Poll]:
    """Routes the agent's signals to its new workers through the host, and says how to poll each."""
    is_subprocess = hasattr(context, "subprocess_handlers")  # --run-path uses multiprocessing
    streams = [getattr(context, name, {}) for name in ("stdouts", "stderrs")]
    workers = [
        Worker(local_rank, pid, tuple(filter(None, (paths.get(local_rank) for paths in streams))))
        for local_rank, pid in sorted(pids.items())
    ]

    def gate(close: Original, signalled: list[Worker]) -> Original:
        def gated(death_sig: int | None = None, **kwargs: Any) -> Any:
            host.before_signal(signalled, death_sig or signal.SIGTERM)
            if is_subprocess and host.spare(signalled[0]):
                return None
            return close(death_sig=death_sig, **kwargs)

        return gated

    def poll_function(worker: Worker) -> Any:
        if worker.signals:  # The worker waits for this event before it exits, and the agent is held.
            context._worker_finished_event.set()
        return context._pc.processes[worker.local_rank].exitcode

    if not is_subprocess:
        context._close = gate(context._close, workers)
        return {worker: functools.partial(poll_function, worker) for worker in workers}
    handlers = {worker: context.subprocess_handlers[worker.local_rank] for worker in workers}
    for worker, handler in handlers.items():
        handler.close = gate(handler.close, [worker])
        # The worker has its own descriptors for its logs. torch closes ours only if it has to signal it.
        for log in filter(None, [getattr(handler, name, None) for name in ("_stdout", "_stderr")]):
            log.close()
    return {worker: handler.proc.poll for worker, handler in handlers.items()}


def _tail_to_the_end(original: Original, *args: Any, **kwargs: Any) -> Any:
    """torch's own tail can lose a worker's last lines, and cut a line that is being written in two."""
    if args or kwargs.keys() - {"log_line_filter"} != {"header", "file", "dst", "finished", "interval_sec"}:
        return original(*args, **kwargs)
    texts = tail.follow(kwargs["file"], kwargs["finished"], kwargs["interval_sec"])
    return tail.copy(texts, kwargs["dst"], kwargs["header"], kwargs.get("log_line_filter"))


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
