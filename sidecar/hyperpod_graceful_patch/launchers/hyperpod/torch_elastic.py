"""All that the patch knows of torch's elastic launcher (2.4 and newer)."""

import argparse
import functools
import importlib
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ... import console, log
from ...protocol.launcher_link import WorkerStatus
from ..torch_workers import worker_poll
from ..wrapping import Hooks, Original
from . import messages, tail
from .link import AgentLink


def hook(hooks: Hooks, link: AgentLink) -> None:
    api = importlib.import_module("torch.distributed.elastic.multiprocessing.api")
    tail_log = importlib.import_module("torch.distributed.elastic.multiprocessing.tail_log")
    tails: list[Any] = []

    def on_signal(original: Original, number: int, frame: object) -> None:
        # torch installs this handler whenever it starts workers.
        if number in (signal.SIGTERM, signal.SIGINT) and link.is_open:
            link.terminate(signal.Signals(number).name)
        elif not link.terminating:
            original(number, frame)

    def start_tail(original: Original, new: Any) -> Any:
        if not tails:
            link.closers.append(lambda: [each.stop() for each in tails])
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
    """Checks what `Workers` uses, because it runs at /start, when it is too late to step aside."""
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


class Workers:
    """The workers of one stage."""

    def __init__(self, link: AgentLink) -> None:
        self._link = link
        self._polls: dict[WorkerStatus, Callable[[], int | None]] = {}

    def follow(self, context: Any, pids: dict[int, int]) -> None:
        """From here the agent asks before it sends them a signal."""
        streams = [getattr(context, name, {}) for name in ("stdouts", "stderrs")]
        for local_rank, pid in sorted(pids.items()):
            logs = tuple(filter(None, (paths.get(local_rank) for paths in streams)))
            self._polls[WorkerStatus(local_rank, pid, logs=logs)] = worker_poll(context, local_rank)
        if not hasattr(context, "subprocess_handlers"):  # --run-path uses multiprocessing.
            context._close = self._gate(context._close, tuple(pids.values()), may_spare=False)
            # Such a worker waits for this event before it exits, and in a drain the agent is held.
            self._link.on_drain = context._worker_finished_event.set
            return
        for local_rank, handler in context.subprocess_handlers.items():
            handler.close = self._gate(handler.close, (pids[local_rank],), may_spare=True)
            # The worker has its own descriptors for its logs. torch closes ours only if it has to signal it.
            for file in filter(None, [getattr(handler, name, None) for name in ("_stdout", "_stderr")]):
                file.close()

    def watch(self) -> None:
        """Tells the parent of each exit at once, so that it knows which worker failed first."""
        for worker in self._polls:
            console.start_thread("watching a worker", functools.partial(self._await_exit, worker.pid))

    def statuses(self) -> tuple[WorkerStatus, ...]:
        return tuple(replace(worker, code=poll()) for worker, poll in self._polls.items())

    def _await_exit(self, pid: int) -> None:
        with log.suppress(ChildProcessError):  # The monitor loop has reaped it first.
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        self._link.tell(messages.Exited(pid, self.statuses()))

    def _gate(self, close: Original, pids: tuple[int, ...], may_spare: bool) -> Original:
        def gated(death_sig: int | None = None, **kwargs: Any) -> Any:
            answer = self._link.ask(messages.Signalling(self.statuses(), pids, death_sig or signal.SIGTERM))
            return None if may_spare and answer.spare else close(death_sig=death_sig, **kwargs)

        return gated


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
