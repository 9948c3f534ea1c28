"""The job link, and the agent's own cost under heavy output."""

import contextlib
import re
import selectors
import socket
import time
from functools import partial

import psutil

from hyperpod_graceful.rehearsal.agent_api import free_port
from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol.peer_link import PeerState
from tests.support.agent import WORKER, start_together
from tests.support.job_link import join
from tools.bench.figures import alternate
from tools.bench.on_machine import agent
from tools.waiting import until

GANG = {variables.GANG: "true", variables.LINK_SECRET: "bench"}
PEERS = 1000


def link_latency() -> None:
    """SIGTERM on one pod to the handler on another, by way of node rank 0"""

    def measure() -> float:
        port = free_port()
        with contextlib.ExitStack() as stack:
            pods = [
                stack.enter_context(
                    agent(WORKER, "--save=0.3", ranks=1, host=f"127.0.0.{n}", port=port, env=GANG)
                )
                for n in (2, 3, 4)
            ]
            for pod in start_together(pods):
                pod.prints(": training")
            began = time.time()
            pods[1].terminate().exit_code()
            return (
                float(re.findall(r"got SIGTERM at (\S+)", pods[2].prints("got SIGTERM").log)[0]) - began
            ) * 1000

    alternate({"ours": measure}, 9, "ms")


def link_fan_out() -> None:
    """SIGTERM on node rank 0 to the last of 1,000 simulated agents, which this process plays"""
    grown = []

    def measure() -> float:
        with agent(WORKER, "--save=2", ranks=1, env=GANG) as hub, contextlib.ExitStack() as stack:
            hub.trains(nnodes=PEERS + 1)
            process, peers = psutil.Process(hub.process.pid), stack.enter_context(selectors.DefaultSelector())
            before, port = process.memory_info().rss, hub.link_port
            for node in range(1, PEERS + 1):
                peers.register(stack.enter_context(_connect(port, node)), selectors.EVENT_READ)
            grown.append((process.memory_info().rss - before) / 1e6)
            began = time.perf_counter()
            hub.terminate()
            while peers.get_map():
                assert time.perf_counter() - began < 30, f"{len(peers.get_map())} peers were not told"
                for key, _ in peers.select(1):
                    if isinstance(key.fileobj, socket.socket) and b'"notice"' in key.fileobj.recv(65536):
                        peers.unregister(key.fileobj)
            return time.perf_counter() - began

    alternate({"ours": measure}, 5, "s")
    print(f"  the hub grew by at most {max(grown):.1f} MB")


def _connect(port: int, node: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), 30)
    assert join(connection, "bench", PeerState(f"0/{PEERS + 1}", node))
    return connection


def tee_cpu() -> None:
    """the agent's CPU time to pass on 2,000,000 lines from 2 ranks with --tee"""
    program = "import sys; sys.stdout.write('step 1 loss 0.123456 lr 0.0003 grad_norm 1.0\\n' * 1_000_000)"

    def measure(stock: bool) -> float:
        with agent("--no-python", "python", "-c", program, stock=stock) as job:
            process = job.reaches("ready").itself
            before = sum(process.cpu_times()[:2])
            job.api.start()
            until(lambda: job.api.state() == "completed", "the end", 120, 0.5)
            return float(sum(process.cpu_times()[:2]) - before)

    alternate({"stock": partial(measure, True), "ours": partial(measure, False)}, 5, "s")


ALL = [link_latency, link_fan_out, tee_cpu]
