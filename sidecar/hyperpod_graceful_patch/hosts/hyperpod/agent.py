"""All that the patch knows of the agent's internals (1.0.0 to 1.1.3). It checks before it changes."""

import importlib
import importlib.util
from typing import Any

from ... import waiting
from ...core import failures
from ...core.attempt import POST_TRAIN, PRE_TRAIN, TRAIN, Fault
from ...core.outcome import decide
from ...processes import logs
from ...protocol import codec
from ..hooks import Hooks, Original
from . import torch_elastic
from .api_guard import ApiGuard
from .host import HyperPodHost
from .uvicorn_server import ApiServer

_PACKAGE = "hyperpod_elastic_agent"


def patch(host: HyperPodHost) -> None:
    hooks = Hooks()
    _hook_agent(hooks, _AgentHooks(host))
    _hook_server(hooks, host)
    # The agent's SIGCHLD handler garbles exit codes and can hide a failure, so our reaper replaces it.
    context = hooks.require(_module("pcontext.pcontext"), "HyperpodSubprocessContext")
    if hasattr(context, "_reap_zombies"):
        hooks.require(context, "__init__", "ENABLE_SIGCHLD_HANDLER")
        hooks.assign(context, "ENABLE_SIGCHLD_HANDLER", False)
    torch_elastic.hook(hooks, host)
    hooks.install()


def _module(name: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{name}")


def _hook_agent(hooks: Hooks, ours: "_AgentHooks") -> None:
    if importlib.util.find_spec(f"{_PACKAGE}.elastic_agent"):  # Since 1.1, each restart mode has a class.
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


def _hook_server(hooks: Hooks, host: HyperPodHost) -> None:
    thread_class = hooks.require(_module("server.server"), "HyperPodElasticAgentServer")
    hooks.require(thread_class, "__init__", "_server", "uvicorn")
    server_class = importlib.import_module("uvicorn").Server
    hooks.require(server_class, "main_loop")
    hooks.require(server_class, "__init__", "config", "should_exit", "server_state")

    def run(original: Original, thread: Any) -> None:
        config = thread._server.config
        config.app = ApiGuard(config.app, host, config.port)
        server = ApiServer(thread._server)
        with host.worker_access():
            host.closers.append(server.stop)
        server.serve(lambda: original(thread))
        if host.supervisor.terminating:
            waiting.forever()  # An agent that is still starting would take this thread's end for a crash.

    def shutdown(_: Original, thread: Any) -> None:
        thread._server.should_exit = True  # The agent's force_exit would skip the lifespan's shutdown.

    hooks.around(thread_class, "run", run, "_server")
    hooks.around(thread_class, "shutdown", shutdown, "should_exit")


class _AgentHooks:
    def __init__(self, host: HyperPodHost) -> None:
        self._host, self._supervisor, self._history = host, host.supervisor, host.supervisor.history

    def init(self, original: Original, agent: Any, *args: Any, **kwargs: Any) -> None:
        original(agent, *args, **kwargs)
        self._host.constructed(agent._train_wg.spec.local_world_size, hasattr(agent, "_pause_workers"))

    def start_workers(self, original: Original, agent: Any, group: Any) -> Any:
        stage = (
            TRAIN if group is agent._train_wg else PRE_TRAIN if group is agent._pre_train_wg else POST_TRAIN
        )
        with self._host.worker_access():
            with self._host.spawning(stage):
                pids = original(agent, group)
            polls = torch_elastic.follow(agent._pcontext, pids, self._host)
            self._host.spawned(polls, stage, group is (agent._post_train_wg or agent._train_wg))
            self._report(agent)
        return pids

    def monitor_workers(self, original: Original, agent: Any, group: Any) -> Any:
        with self._host.worker_access():
            self._report(agent)
            if self._withholds_result(agent):
                return torch_elastic.healthy_result()
        result = original(agent, group)
        with self._host.worker_access():
            if self._withholds_result(agent):
                return torch_elastic.healthy_result()
            if self._history.current.abort_reason and result.state.name == "SUCCEEDED":
                result.state = type(result.state).FAILED
        return result

    def _withholds_result(self, agent: Any) -> bool:
        # At a /stop, in-process restart must know of dead workers, or it would wait for them to pause.
        must_know = self._host.in_process_restart and agent._agent_state.name == "STOPPING"
        return not must_know and self._host.withholds_result()

    def stop_workers(self, original: Original, agent: Any, *args: Any, **kwargs: Any) -> Any:
        # Agent 1.0 has no graceful /stop.
        graceful, timeout = getattr(agent, "get_graceful_shutdown_params", lambda: (False, None))()
        self._host.before_stop(bool(graceful), timeout)
        try:
            return original(agent, *args, **kwargs)
        finally:
            self._host.kill_spared()

    def shutdown(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self._host.worker_access():
            pass  # An agent that crashes during a drain must not take the workers with it.
        return original(*args, **kwargs)

    def set_state(self, original: Original, agent: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        supervisor = self._supervisor
        with supervisor.lock:
            if supervisor.terminating:
                return  # The API server calls this too, and must not be held.
            supervisor.catch_up()
            attempt, ends = self._history.current, state.name in ("COMPLETED", "FAULTED")
            if attempt.abort_reason and ends and not failures.first_failed_worker(attempt):
                state = type(state).FAULTED
                if hasattr(agent, "_agent_reason"):  # Agent 1.0 takes no reason.
                    args, kwargs = (), {"reason": "PeerTerminated", "message": attempt.abort_reason}
            before = agent._agent_state
            original(agent, state, *args, **kwargs)
            if agent._agent_state is before:
                return
            match state.name:
                case "RUNNING":
                    supervisor.begin_attempt(self._host.next_start, self._host.in_process_restart)
                case "COMPLETED":
                    supervisor.complete_attempt()
                    supervisor.note_completion()
                case "FAULTED":
                    self._on_fault(agent)
                case "STOPPING":
                    attempt.interrupt("/stop")
                case _ if attempt.stopped:
                    supervisor.end_attempt()
            self._report(agent)

    def _on_fault(self, agent: Any) -> None:
        reason = getattr(agent, "_agent_reason", None) or "unhealthy workers"
        message = codec.printable(getattr(agent, "_agent_message", None) or "")
        if is_log_rule := reason.startswith("Log"):  # A fixed sentence precedes the lines that matched.
            message = message[max(0, message.find("{")) :]
        first = self._history.current.workers[:1]  # Log rules read only local rank 0.
        lines = logs.last_lines(path for worker in first for path in worker.logs)
        text = ": ".join(filter(None, [reason, message]))
        self._supervisor.fail_attempt(Fault("the agent", text, is_log_rule, lines))
        if reason.startswith("LogHang"):
            self._supervisor.workers.show_stacks()

    def _report(self, agent: Any) -> None:
        """Tells the sidecar the agent's state, with a few words for its timeline."""
        state, attempt = agent._agent_state.name.lower(), self._history.current
        text = {"ready": "waiting for /start", "stopping": "told to /stop"}.get(state, "starting its workers")
        if state == "running" and attempt.start:
            where = f"attempt {attempt.start.number} as node rank {attempt.start.node_rank}"
            text = f"{where}: {attempt.stage} x{len(attempt.workers)}" if attempt.stage else where
        elif state in ("completed", "faulted"):
            outcome = decide(attempt)
            text = outcome.detail if outcome.name == "failed" else attempt.abort_reason or outcome.detail
        self._supervisor.report(state, text)
