"""Plays the training operator, the sidecar and the kubelet for one agent on this machine."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hyperpod_graceful.command_line.address import stated_address
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.rehearsal.agent_api import AgentApi, free_port
from hyperpod_graceful_patch import codec, protocol, waiting
from hyperpod_graceful_patch.processes import proc

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Plan:
    command: list[str]
    environ: dict[str, str]
    entrypoint: list[str]  # the words in front of the command; none for a stock job
    grace: float  # seconds from SIGTERM to SIGKILL
    after: float | None  # seconds from /start to SIGTERM; None waits for the job's end
    least_training: float | None = None  # SIGTERM also waits until it has trained for so many seconds


@dataclass(frozen=True)
class Result:
    state: str | None  # the agent's when it was terminated; None if the command had exited by then
    code: int
    seconds: float  # from SIGTERM to the exit
    record: protocol.OutcomeRecord | None


def start_and_terminate(plan: Plan, say: Callable[[str], None]) -> Result:
    command, api = _with_server(plan.command)
    say(f"waiting for the agent at {api.host}:{api.port}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        record, training = Path(scratch, "record"), threading.Event()
        # Without resource_config_dir the agent writes under /opt/ml, which takes root.
        environ = {"NNODES": "1", "PET_RDZV_CONF": f"resource_config_dir={scratch}", **plan.environ}
        environ[protocol.RECORD] = str(record)
        if plan.least_training is not None:
            environ[protocol.STATE] = scratch
            stack.enter_context(_sidecar(scratch, training))
        words = [*plan.entrypoint, *command]
        job = subprocess.Popen(words, env=environ, stdout=sys.stdout, start_new_session=True)
        try:
            state = _train(job, api, plan, training, say)
        finally:  # also on Ctrl-C, which does not reach the job's own session
            seconds = _terminate(job, plan.grace)
        text = record.read_bytes() if record.exists() else None
    code = job.returncode if job.returncode >= 0 else 128 - job.returncode
    return Result(state, code, seconds, codec.decode(protocol.OutcomeRecord, text) if text else None)


def _with_server(command: list[str]) -> tuple[list[str], AgentApi]:
    """Keeps a direct agent on loopback and off a port that is in use. Its own options still win."""
    if os.path.basename(command[0]) == "hyperpodrun":
        command = [command[0], "--server-host=127.0.0.1", f"--server-port={free_port()}", *command[1:]]
    host, port = stated_address({"command": command})
    host, port = host if host and host != "0.0.0.0" else "127.0.0.1", port or protocol.DEFAULT_AGENT_PORT
    try:
        socket.create_server((host, port)).close()  # or /start would go to somebody else's server
    except (OSError, OverflowError) as error:
        raise InputError(f"the agent cannot listen on {host}:{port} ({error}); see --server-port") from None
    return command, AgentApi(port, host)


@contextlib.contextmanager
def _sidecar(folder: str, training: threading.Event) -> Iterator[None]:
    """Sets `training` when the agent knows whether the job is protected, which is when training starts."""

    def listen() -> None:
        with (
            contextlib.suppress(OSError, ValueError),
            server.accept()[0] as agent,
            agent.makefile("rb") as lines,
        ):
            for line in lines:
                state = codec.decode_line(line, protocol.AgentState)
                if state and state.report and state.report.protection:
                    training.set()

    with socket.create_server(os.path.join(folder, protocol.SOCKET), family=socket.AF_UNIX) as server:
        threading.Thread(target=listen, daemon=True).start()
        yield


def _train(
    job: "subprocess.Popen[bytes]",
    api: AgentApi,
    plan: Plan,
    training: threading.Event,
    say: Callable[[str], None],
) -> str | None:
    """The agent's state when it is time to terminate, or None if the command has exited."""

    def reach(states: tuple[str, ...], deadline: float, early: Callable[[], bool] = bool) -> str | None:
        waiting.until(
            lambda: job.poll() is not None or early() or api.state() in states, deadline, _POLL_SECONDS
        )
        return None if job.poll() is not None else api.state() or "running"

    state = reach(("ready", "faulted"), math.inf)
    if state != "ready":
        return state
    api.start(ipVersion="1", rankIps=[{"rank": 0, "ip": "127.0.0.1"}])
    say("sent /start")
    ended, deadline = (
        ("completed", "faulted"),
        time.monotonic() + (math.inf if plan.after is None else plan.after),
    )
    if plan.least_training is not None:
        reach(ended, math.inf, training.is_set)
        deadline = max(deadline, time.monotonic() + plan.least_training)
    state = reach(ended, deadline)
    if state:
        say(f"the agent says {state}; sending SIGTERM")
    return state


def _terminate(job: "subprocess.Popen[bytes]", grace: float) -> float:
    """As the kubelet does: SIGTERM to the first process, and in the end SIGKILL to all."""
    others = proc.descendants([job.pid], proc.everything()) if job.poll() is None else []
    began = time.monotonic()
    job.terminate()
    try:
        waiting.until(lambda: job.poll() is not None, began + grace)
        return time.monotonic() - began
    finally:
        job.kill()
        job.wait()
        for process in others:
            process.send(signal.SIGKILL)
