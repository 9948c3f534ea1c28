"""All that the patch knows of the agent's internals (1.0.0 to 1.1.3). It checks before it changes."""

import importlib
import importlib.util
import os
import signal
import sys
import threading
from typing import Any

from ... import log, variables, waiting
from ...core.attempt import POST_TRAIN, PRE_TRAIN, TRAIN
from ...protocol.launcher_link import Unknown
from ...rank.exceptions import tell_parent
from .. import programs
from ..wrapping import Hooks, Original
from . import messages, torch_elastic
from .api_guard import ApiGuard
from .link import AgentLink
from .uvicorn_server import ApiServer

_PACKAGE = "hyperpod_elastic_agent"


def install(_package: object) -> None:
    try:
        _patch(AgentLink())
    except Exception as error:
        log.ignored()
        if programs.is_launcher(sys.orig_argv):  # A training script can import the package too.
            tell_parent(Unknown(f"this agent is not one that the patch knows ({error}); running as stock"))


def _patch(link: AgentLink) -> None:
    hooks = Hooks()
    _hook_agent(hooks, _AgentHooks(link))
    _hook_server(hooks, link)
    # The agent's SIGCHLD handler garbles exit codes and can hide a failure. The parent reaps orphans instead.
    context = hooks.require(_module("pcontext.pcontext"), "HyperpodSubprocessContext")
    if hasattr(context, "_reap_zombies"):
        hooks.require(context, "__init__", "ENABLE_SIGCHLD_HANDLER")
        hooks.assign(context, "ENABLE_SIGCHLD_HANDLER", False)
    torch_elastic.hook(hooks, link)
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
    hooks.around(base, "set_agent_state", ours.set_state, "_agent_state")


def _hook_server(hooks: Hooks, link: AgentLink) -> None:
    thread_class = hooks.require(_module("server.server"), "HyperPodElasticAgentServer")
    hooks.require(thread_class, "__init__", "_server", "uvicorn")
    server_class = importlib.import_module("uvicorn").Server
    hooks.require(server_class, "main_loop")
    hooks.require(server_class, "__init__", "config", "should_exit", "server_state")

    def run(original: Original, thread: Any) -> None:
        config = thread._server.config
        config.app = ApiGuard(config.app, link)
        server = ApiServer(thread._server)
        link.closers.append(server.stop)
        server.serve(lambda: original(thread))
        if link.terminating:
            waiting.forever()  # An agent that is still starting would take this thread's end for a crash.

    def shutdown(_: Original, thread: Any) -> None:
        thread._server.should_exit = True  # The agent's force_exit would skip the lifespan's shutdown.

    hooks.around(thread_class, "run", run, "_server")
    hooks.around(thread_class, "shutdown", shutdown, "should_exit")


class _AgentHooks:
    """Each public method stands in for the function of the agent's that it gets."""

    def __init__(self, link: AgentLink) -> None:
        self._link, self._workers = link, torch_elastic.Workers(link)
        self._checkpoint = os.environ.get(variables.CHECKPOINT, "off")
        self._settled: set[object] = set()  # What the parent has let the monitor loop act on.
        self._changing_state = threading.Lock()  # The parent must hear of a state before its effects.

    def init(self, original: Original, agent: Any, *args: Any, **kwargs: Any) -> None:
        self._link.open()
        _prepare_environment()
        original(agent, *args, **kwargs)
        ranks, state = agent._train_wg.spec.local_world_size, agent._agent_state.name.lower()
        self._link.tell(messages.Constructed(ranks, _pauses(agent), state, os.environ.get("NPROC_PER_NODE")))
        self._link.is_loading = False

    def start_workers(self, original: Original, agent: Any, group: Any) -> Any:
        stage = (
            TRAIN if group is agent._train_wg else PRE_TRAIN if group is agent._pre_train_wg else POST_TRAIN
        )
        self._ask(messages.Spawning())
        os.environ[variables.CHECKPOINT] = (
            self._checkpoint if stage == TRAIN and not _pauses(agent) else "off"
        )
        self._workers, self._settled = torch_elastic.Workers(self._link), set()
        try:
            pids = original(agent, group)
            self._workers.follow(agent._pcontext, pids)
        finally:
            is_last_stage = group is (agent._post_train_wg or agent._train_wg)
            self._link.ask(messages.Spawned(self._workers.statuses(), stage, is_last_stage))
        self._workers.watch()
        return pids

    def monitor_workers(self, original: Original, agent: Any, group: Any) -> Any:
        if self._may_act(None).withhold:
            return torch_elastic.healthy_result()
        result = original(agent, group)
        answer = self._may_act(result.state.name)
        if answer.withhold:
            return torch_elastic.healthy_result()
        if answer.abort_reason and result.state.name == "SUCCEEDED":
            result.state = type(result.state).FAILED
        return result

    def stop_workers(self, original: Original, agent: Any, *args: Any, **kwargs: Any) -> Any:
        # Agent 1.0 has no graceful /stop.
        graceful, timeout = getattr(agent, "get_graceful_shutdown_params", lambda: (False, None))()
        self._ask(messages.Stopping(bool(graceful), timeout or 0.0))
        return original(agent, *args, **kwargs)

    def set_state(self, original: Original, agent: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        is_end = state.name in ("COMPLETED", "FAULTED")  # Only the monitor loop sets these, so it may wait.
        if is_end and (why := self._ask(messages.Monitoring(self._workers.statuses())).abort_reason):
            state = type(state).FAULTED
            if hasattr(agent, "_agent_reason"):  # Agent 1.0 takes no reason.
                args, kwargs = (), {"reason": "PeerTerminated", "message": why}
        given = dict(zip(("reason", "message"), args, strict=False)) | kwargs
        reason, message = given.get("reason"), (given.get("message") or "")[:4096]
        with self._changing_state:
            if self._link.terminating:
                return
            before = agent._agent_state
            change = messages.StateChanged(state.name.lower(), self._link.next_start, reason, message)
            if (before.name, state.name) in (("READY", "RUNNING"), ("RUNNING", "FAULTED")):
                # Only the parent knows whether this or a termination came first.
                if not self._link.tell(change).withhold:
                    original(agent, state, *args, **kwargs)
                return
            original(agent, state, *args, **kwargs)
            if agent._agent_state is not before:  # The agent may have refused the change.
                self._link.tell(change)

    def _ask(self, question: object) -> messages.Go:
        with self._changing_state:
            pass
        return self._link.ask(question)

    def _may_act(self, result: str | None) -> messages.Go:
        """The loop polls ten times a second, so it asks only about what is new."""
        statuses = self._workers.statuses()
        if (statuses, result) in self._settled:
            return messages.Go()
        answer = self._ask(messages.Monitoring(statuses))
        if not (answer.withhold or answer.abort_reason):
            self._settled.add((statuses, result))
        return answer


def _pauses(agent: Any) -> bool:
    """Whether it runs with --inprocess-restart."""
    return hasattr(agent, "_pause_workers")


def _prepare_environment() -> None:
    # The workers get the PATH that they would without us. Our shims' folder is named after the socket.
    folders, ours = os.environ.get("PATH", "").split(os.pathsep), os.environ.get(variables.RANK_SOCKET)
    if len(theirs := [each for each in folders if os.path.basename(each) != ours]) < len(folders):
        os.environ["PATH"] = os.pathsep.join(theirs)
    if os.environ.get(variables.DRAIN_SIGNAL) == signal.SIGUSR1.name:
        # Without this, elastic_event_detected() stays false.
        os.environ.setdefault("HYPERPOD_SIGNAL_COORDINATION", "distributed")
