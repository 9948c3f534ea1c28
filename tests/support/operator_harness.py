"""The operator's reactions, with simulated sidecars on loopback that speak version 1."""

import asyncio
import json
import time
from dataclasses import replace

from hyperpod_graceful.cluster.cache import ClusterCache, Job
from hyperpod_graceful.cluster.events import Events
from hyperpod_graceful.controller.reactions import Controller
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.injection.containers import SidecarSpec
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.pods import Address, Pod
from hyperpod_graceful.webhook.admission import Admission

JOB = Job("team", "job", "job-uid")


class SimulatedSidecars:
    """One listener for them all. A request's token tells which pod it is for."""

    def __init__(self):
        self.questions, self.notices = [], []

    async def listen(self):
        self.server = await asyncio.start_server(self._answer, "127.0.0.1", 0, backlog=2048)
        return self.server.sockets[0].getsockname()[1]

    async def _answer(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.lower().split(": ", 1) for line in lines)
        pod = headers["authorization"].removeprefix("bearer ")
        if first.startswith("POST /v1/notice "):
            self.notices.append(
                (pod, json.loads(await reader.readexactly(int(headers["content-length"]))), time.time())
            )
            body = b'{"v": 1, "delivered": true}'
        else:
            assert first.startswith("GET /v1/state ")
            self.questions.append(pod)
            body = json.dumps(
                {"v": 1, "agent": "patched", "training": None if "spare" in pod else "0/2"}
            ).encode()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        writer.close()


class OperatorHarness:
    def __init__(self, port, names, kube=None):
        config, cache, events = (
            Config("system", "name", SidecarSpec("ours:1")),
            ClusterCache(kube, 1),
            Events(kube),
        )
        self.sidecars = SidecarClient()
        self.reactions = Controller(config, cache, Admission(config, cache, events), events, self.sidecars)
        self.reactions.job_changed(JOB, deleted=False)
        self.pods = {}
        for name in names:
            address = Address(f"http://127.0.0.1:{port}", name)
            self.pods[name] = Pod("team", name, f"uid-{name}", "job", True, address, True, 0, None, None, ())
            self.change(name)

    def change(self, name, **fields):
        self.pods[name] = replace(self.pods[name], **fields)
        self.reactions.pod_changed(self.pods[name], {}, deleted=False)
