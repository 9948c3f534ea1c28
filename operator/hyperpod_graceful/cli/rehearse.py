"""`rehearse`: plays the training operator and the kubelet for one agent on this machine."""

import argparse
import json
import math
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from hyperpod_graceful.cli import run
from hyperpod_graceful.cli.agent_api import AgentApi, free_port
from hyperpod_graceful.command_line.address import stated_address
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.names import PREFIX, Json
from hyperpod_graceful.model.settings import MARGIN
from hyperpod_graceful_patch import protocol, waiting
from hyperpod_graceful_patch.processes import proc

_LEAST_TIMEOUT = 10


def main(args: argparse.Namespace) -> int:
    command, api = _with_server(run.words(args))
    grace = (args.drain_timeout or protocol.DEFAULT_DRAIN_TIMEOUT) + MARGIN
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job is not left behind
    _say(f"waiting for the agent at {api.host}:{api.port}")
    with tempfile.TemporaryDirectory() as scratch:
        record = Path(scratch, "record")
        # Without resource_config_dir the agent writes under /opt/ml, which takes root.
        environ = {"NNODES": "1", "PET_RDZV_CONF": f"resource_config_dir={scratch}", **run.environment(args)}
        environ[protocol.RECORD] = str(record)
        words = command if args.stock else run.launcher(command)
        job = subprocess.Popen(words, env=environ, start_new_session=True)
        try:
            state = _train(job, api, args.after)
        finally:  # also on Ctrl-C, which does not reach the job's own session
            seconds = _terminate(job, grace)
        ending = json.loads(record.read_text()) if record.exists() else None

    code = job.returncode if job.returncode >= 0 else 128 - job.returncode
    if state is None:
        _say(f"the command exited with {code} before it was terminated; its output above may say why")
        return 1
    for line in summary(ending, state, code, seconds):
        _say(line)
    return int(ending["outcome"] in ("failed", "timed-out") if ending else state == "faulted")


def summary(ending: Json | None, state: str, code: int, seconds: float) -> list[str]:
    outcome = ending["outcome"] if ending else "none (the stock agent reports none)"
    lines = [f"outcome: {outcome}", f"exit code: {code}", f"time from SIGTERM to exit: {seconds:.1f}s"]
    fits = max(_LEAST_TIMEOUT, math.ceil(2 * seconds / 5) * 5)
    if ending and ending["outcome"] == "timed-out":
        lines.append(f"the drain-timeout was too short to measure one: try --drain-timeout {2 * fits}s")
    else:
        lines.append(f'{PREFIX}drain-timeout: "{fits}s" would fit at least twice over')
    if state != "running":
        lines.append(f"the job had already {state}; to time a checkpoint, terminate it sooner with --after")
    return lines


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


def _train(job: "subprocess.Popen[bytes]", api: AgentApi, after: float | None) -> str | None:
    """The agent's state when it is time to terminate, or None if the command has exited."""

    def reach(states: tuple[str, ...], deadline: float) -> str | None:
        waiting.until(lambda: job.poll() is not None or api.state() in states, deadline, 0.25)
        return None if job.poll() is not None else api.state() or "running"

    state = reach(("ready", "faulted"), math.inf)
    if state != "ready":
        return state
    api.start(ipVersion="1", rankIps=[{"rank": 0, "ip": "127.0.0.1"}])
    _say("sent /start")
    state = reach(("completed", "faulted"), time.monotonic() + (after or math.inf))
    if state:
        _say(f"the agent says {state}; sending SIGTERM")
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


def _say(text: str) -> None:
    print(f"[rehearse] {text}", flush=True)
