"""All that the patch knows of the agent's internals (1.0.0 to 1.1.3). It checks before it changes."""

import importlib
import importlib.util
import os
from typing import Any

from ... import codec, waiting
from ...core import failures
from ...core.history import POST_TRAIN, PRE_TRAIN, TRAIN
from ...core.outcome import describe
from ...processes import logs
from ...supervisor import AgentInfo, Supervisor
from ..hooks import Hooks, Original
from . import torch_elastic
from .api_guard import ApiGuard
from .uvicorn_server import ApiServer

_PACKAGE = "hyperpod_elastic_agent"


def patch(supervisor: Supervisor) -> None:
    hooks = Hooks()
    _hook_agent(hooks, _AgentHooks(supervisor))
    _hook_server(hooks, supervisor)
    # The agent's SIGCHLD handler garbles exit codes and can hide a failure, so WorkerReaper replaces it.
    context = hooks.require(_module("pcontext.pcontext"), "HyperpodSubprocessContext")
    if hasattr(context, "_reap_zombies"):
        hooks.require(context, "__init__", "ENABLE_SIGCHLD_HANDLER")
        hooks.assign(context, "ENABLE_SIGCHLD_HANDLER", False)
    torch_elastic.hook(hooks, supervisor)
    hooks.install()


def _module(name: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{name}")


def _hook_agent(hooks: Hooks, ours: "_AgentHooks") -> None:
    if importlib.util.find_spec(f"{_PACKAGE}.elastic_agent"):  # since 1.1, one class a restart mode
        base = hooks.require(_module("elastic_agent.hyperpod_elastic_agent"), "HyperPodElasticAgent")
        plain = hooks.require(_module("elastic_agent.plr_hyperpod_elastic_agent"), "PLRHyperPodElasticAgent")
        ipr = hooks.require(_module("elastic_agent.ipr_hyperpod_elastic_agent"), "IPRHyperPodElasticAgent")
        hooks.around(ipr, "_stop_workers", ours.stop_workers)
        hooks.around(ipr, "_pause_workers", ours.stop_workers)
    else:
        base = plain = hooks.require(_module("hyperpod_elastic_agent"), "HyperPodElasticAgent")
    states = hooks.require(_module("server.util"), "AgentState")
    for name in ("READY", "RUNNING", "COMPLETED", "FAULTED", "STOPPING"):
        hooks.require(states, name)
    hooks.around(base, "__init__", ours.init, "_pre_train_wg", "_train_wg", "_post_train_wg")
    hooks.require(plain, "_invoke_run", "_monitor_workers", "_stop_workers", "set_agent_state")
    hooks.around(plain, "_stop_workers", ours.stop_workers)
    hooks.around(base, "_start_workers", ours.start_workers, "_pcontext")
    hooks.around(base, "_monitor_workers", ours.monitor_workers)
    hooks.around(base, "_shutdown", ours.shutdown)
    hooks.around(base, "set_agent_state", ours.set_state, "_agent_state")


def _hook_server(hooks: Hooks, supervisor: Supervisor) -> None:
    thread_class = hooks.require(_module("server.server"), "HyperPodElasticAgentServer")
    hooks.require(thread_class, "__init__", "_server", "uvicorn")
    server_class = importlib.import_module("uvicorn").Server
    hooks.require(server_class, "main_loop")
    hooks.require(server_class, "__init__", "config", "should_exit", "server_state")

    def run(original: Original, thread: Any) -> None:
        thread._server.config.app = ApiGuard(thread._server.config.app, supervisor)
        server = ApiServer(thread._server)
        supervisor.peers.port = thread._server.config.port
        with supervisor.worker_access():
            supervisor.closers.append(server.stop)
        server.serve(lambda: original(thread))
        if supervisor.terminating:
            waiting.forever()  # an agent that is still starting would take this thread's end for a crash

    def shutdown(_: Original, thread: Any) -> None:
        thread._server.should_exit = True  # and not force_exit, which skips the lifespan's shutdown

    hooks.around(thread_class, "run", run, "_server")
    hooks.around(thread_class, "shutdown", shutdown, "should_exit")


class _AgentHooks:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._history = supervisor.history

    def init(self, original: Original, agent: Any, *args: Any, **kwargs: Any) -> None:
        original(agent, *args, **kwargs)
        ranks = agent._train_wg.spec.local_world_size
        in_process = hasattr(agent, "_pause_workers")
        self._supervisor.constructed(AgentInfo(ranks, os.environ.get("NPROC_PER_NODE"), in_process))

    def start_workers(self, original: Original, agent: Any, group: Any) -> Any:
        stage = (
            TRAIN if group is agent._train_wg else PRE_TRAIN if group is agent._pre_train_wg else POST_TRAIN
        )
        supervisor, workers = self._supervisor, self._supervisor.workers
        with supervisor.worker_access():
            with workers.spawning(stage, supervisor.agent_info.in_process_restart):
                pids = original(agent, group)
            polls = torch_elastic.follow(agent._pcontext, pids, supervisor)
            workers.reaper.add(stage, group is (agent._post_train_wg or agent._train_wg), polls)
            supervisor.peers.tell_health()
            self._report(agent)
        return pids

    def monitor_workers(self, original: Original, agent: Any, group: Any) -> Any:
        supervisor = self._supervisor
        with supervisor.worker_access():
            supervisor.workers.look_for_handlers()
            self._report(agent)
            if self._withholds_result(agent):
                return torch_elastic.healthy_result()
        result = original(agent, group)
        with supervisor.worker_access():
            if self._withholds_result(agent):
                return torch_elastic.healthy_result()
            if self._history.abort_reason and result.state.name == "SUCCEEDED":
                result.state = type(result.state).FAILED
        return result

    def _withholds_result(self, agent: Any) -> bool:
        # At a /stop, in-process restart must know of dead workers, or it would wait for them to pause.
        must_know = self._supervisor.agent_info.in_process_restart and agent._agent_state.name == "STOPPING"
        return not must_know and self._supervisor.withholds_result()

    def stop_workers(self, original: Original, agent: Any, *args: Any, **kwargs: Any) -> Any:
        # Agent 1.0 has no graceful /stop.
        graceful, timeout = getattr(agent, "get_graceful_shutdown_params", lambda: (False, None))()
        self._supervisor.before_stop(bool(graceful), timeout)
        try:
            return original(agent, *args, **kwargs)
        finally:
            with self._supervisor.lock:
                self._supervisor.workers.reaper.kill_spared()

    def shutdown(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self._supervisor.worker_access():
            pass  # an agent that crashes during a drain must not take the workers with it
        return original(*args, **kwargs)

    def set_state(self, original: Original, agent: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        supervisor, history = self._supervisor, self._history
        with supervisor.lock:
            if supervisor.terminating:
                return  # the API server calls this too, and must not be held
            supervisor.workers.reaper.collect()
            supervisor.notice_pod_going()
            ends = state.name in ("COMPLETED", "FAULTED")
            if history.abort_reason and ends and not failures.failed_workers(history.current):
                state = type(state).FAULTED
                if hasattr(agent, "_agent_reason"):  # agent 1.0 takes no reason
                    args, kwargs = (), {"reason": "PeerTerminated", "message": history.abort_reason}
            before = agent._agent_state
            original(agent, state, *args, **kwargs)
            if agent._agent_state is before:
                return
            match state.name:
                case "RUNNING":
                    supervisor.on_start()
                case "COMPLETED":
                    history.completed()
                case "FAULTED":
                    self._on_fault(agent)
                case "STOPPING":
                    history.stop_requested()
                case _ if history.current.halted:
                    history.ended()
            supervisor.peers.tell_health()
            self._report(agent)

    def _on_fault(self, agent: Any) -> None:
        reason = getattr(agent, "_agent_reason", None) or "unhealthy workers"
        message = codec.printable(getattr(agent, "_agent_message", None) or "")
        if reason.startswith("Log"):  # its message is a fixed sentence, and then the lines that matched
            message = message[max(0, message.find("{")) :]
        first = self._history.current.workers[:1]  # log rules read local rank 0
        lines = logs.last_lines(path for worker in first for path in worker.logs)
        self._history.faulted(reason, message, lines)
        if reason.startswith("LogHang"):
            self._supervisor.workers.show_stacks()

    def _report(self, agent: Any) -> None:
        state = agent._agent_state.name.lower()
        self._supervisor.report(state, describe(state, self._history))
