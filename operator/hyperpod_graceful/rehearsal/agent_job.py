"""A local job that runs under AWS's agent, for which we play the training operator."""

import glob
import math
import os
import socket
from pathlib import Path

from hyperpod_graceful.command_line.address import stated_address
from hyperpod_graceful.command_line.programs import AGENT
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.rehearsal.agent_api import AgentApi, free_port
from hyperpod_graceful.rehearsal.local_job import POLL_SECONDS, LocalJob, Narrate
from hyperpod_graceful.rehearsal.node import Node
from hyperpod_graceful.rehearsal.pods import Pods
from hyperpod_graceful.rehearsal.termination import JobState
from hyperpod_graceful_patch import variables, waiting
from hyperpod_graceful_patch.log import suppress

_AGENT_NAMES = (AGENT, "hyperpod_elastic_agent")
_LISTENING = "0A"  # a socket's state in /proc/net/tcp


class AgentJob(LocalJob):
    def __init__(self, pods: Pods, say: Narrate) -> None:
        super().__init__(pods, say)
        self._apis = agent_apis(pods)
        self._attempts = 0

    def state(self) -> JobState:
        if self._exited():
            return None
        states = {api.state() for api in self._apis}
        return "faulted" if "faulted" in states else "completed" if states == {"completed"} else "running"

    def begin(self) -> None:
        def settled() -> bool:
            states = {agent_state(node, api) for node, api in zip(self.pods.nodes, self._apis, strict=True)}
            return self._exited() or states == {"ready"} or "faulted" in states

        self.say(f"waiting for the agent at {', '.join(f'{api.host}:{api.port}' for api in self._apis)}")
        waiting.until(settled, math.inf, POLL_SECONDS)
        if self.state() != "running":
            return
        addresses = [{"rank": rank, "ip": api.host} for rank, api in enumerate(self._apis)]
        job = {"nnodes": len(self._apis), "master_addr": self._apis[0].host, "master_port": str(free_port())}
        for rank, api in enumerate(self._apis):
            api.start(rank=rank, faultCount=self._attempts, ipVersion="1", rankIps=addresses, **job)
        self._attempts += 1
        self.say("sent /start")

    def replace(self) -> None:
        for api in self._apis[:-1]:
            with suppress(OSError):  # `begin` finds out why an agent does not answer.
                api.call("POST", "/stop")
        super().replace()

    def _exited(self) -> bool:
        return any(node.exit_code is not None for node in self.pods.nodes)


def names_agent(words: list[str]) -> bool:
    return any(name in word for word in words for name in _AGENT_NAMES)


def agent_apis(pods: Pods) -> list[AgentApi]:
    """Where each pod's agent listens, if the command starts one."""
    addresses = [stated_address({"command": pods.command(rank)}) for rank in range(pods.plan.nodes)]
    return [
        AgentApi(port or variables.DEFAULT_AGENT_PORT, host if host and host != "0.0.0.0" else "127.0.0.1")
        for host, port in addresses
    ]


def check_addresses(apis: list[AgentApi]) -> None:
    if len(set(apis)) < len(apis):
        raise InputError(f"with --nodes, {AGENT} must be the command itself, and have no --server-host")
    for api in apis:
        try:
            socket.create_server((api.host, api.port)).close()
        except (OSError, OverflowError) as error:
            where = f"{api.host}:{api.port}"
            raise InputError(f"the agent cannot listen on {where} ({error}); see --server-port") from None


def agent_state(node: Node, api: AgentApi) -> str | None:
    """Nothing is sent to the port before one of the pod's own processes listens on it."""
    sockets = _listening_sockets(api.port)
    return api.state() if sockets and sockets & _open_files(node) else None


def _listening_sockets(port: int) -> set[str]:
    tables = (Path(table).read_text() for table in glob.glob("/proc/net/tcp*"))
    rows = [line.split() for table in tables for line in table.splitlines()]
    return {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}") and row[3] == _LISTENING}


def _open_files(node: Node) -> set[str]:
    files = set()
    for process in node.processes():
        for link in glob.glob(f"/proc/{process.pid}/fd/*"):
            with suppress(OSError):
                files.add(os.readlink(link))
    return files
