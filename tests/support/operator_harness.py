"""The operator's controller, with simulated sidecars on loopback and an API server in memory."""

import asyncio
import copy
import json
import time
from dataclasses import replace

from hyperpod_graceful.cluster import background
from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.controller.controller import Controller
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.jobs import Job
from hyperpod_graceful.model.pods import Address, Pod
from hyperpod_graceful.model.sidecar import SidecarSpec

JOB = Job("team", "job", "job-uid")
POD = Pod("team", "a", "uid-a", "job", True, None, True, 0, None, None, ())


class MemoryKube(Kube):
    """Stores objects by path, and checks resource versions. `failures` are the next answers' statuses."""

    def __init__(self):
        self.objects, self.failures, self.writes = {}, [], []

    def of_kind(self, plural):
        return [body for path, body in self.objects.items() if path.split("/")[-2] == plural]

    def send(self, method, path, body, timeout=10, **query):
        if self.failures:
            raise ApiError(self.failures.pop(0), "a simulated failure")
        if method == "POST":
            path = f"{path}/{body['metadata']['name']}"
        found = self.objects.get(path)
        if method != "POST" and not found:
            raise ApiError(404, "not found")
        if method == "GET":
            return copy.deepcopy(found)
        if found and found["metadata"]["resourceVersion"] != body["metadata"].get("resourceVersion"):
            raise ApiError(409, "conflict")
        self.writes.append((method, path))
        self.objects[path] = json.loads(json.dumps(body))
        self.objects[path]["metadata"]["resourceVersion"] = str(len(self.writes))
        return copy.deepcopy(self.objects[path])


class SimulatedSidecars:
    """One listener for them all. A request's token tells which pod it is for."""

    def __init__(self):
        self.questions, self.notices = [], []
        self.answers = {}  # by pod: raw HTTP answers that come before the usual ones

    async def listen(self):
        self.server = await asyncio.start_server(self._answer, "127.0.0.1", 0, backlog=2048)
        return self.server.sockets[0].getsockname()[1]

    async def _answer(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.lower().split(": ", 1) for line in lines)
        pod = headers["authorization"].removeprefix("bearer ")
        if first.startswith("POST /v1/notice "):
            notice = json.loads(await reader.readexactly(int(headers["content-length"])))
            self.notices.append((pod, notice, time.time()))
            body = {"v": 1, "delivered": True}
        else:
            assert first.startswith("GET /v1/state ")
            self.questions.append(pod)
            body = {"v": 1, "agent": "patched", "training": None if "spare" in pod else "0/2"}
        writer.write(self.answers[pod].pop(0) if self.answers.get(pod) else http_answer(body))
        writer.close()


def http_answer(body, status=200, header="Server: simulated"):
    text = json.dumps(body)
    return f"HTTP/1.1 {status} -\r\n{header}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


class OperatorHarness:
    def __init__(self, port, names, kube=None):
        self.kube = kube or MemoryKube()
        self.cache, self.sidecars = ClusterCache(self.kube, 30), SidecarClient()
        config = Config("system", "name", SidecarSpec("ours:1"))
        self.controller = Controller(config, self.cache, Events(self.kube), self.sidecars)
        self.controller.job_changed(JOB, deleted=False)
        self.pods = {}
        for name in names:
            address = Address(f"http://127.0.0.1:{port}", name)
            self.pods[name] = replace(POD, name=name, uid=f"uid-{name}", address=address)
            self.change(name)

    def change(self, name, deleted=False, **fields):
        self.pods[name] = replace(self.pods[name], **fields)
        self.controller.pod_changed(self.pods[name], {}, deleted)


def after(change, names=("a", "b", "spare"), kube=None, **answers):
    """The harness, with what its sidecars `heard`, once everything that `change` set off is done."""

    async def play():
        sidecars = SimulatedSidecars()
        sidecars.answers = answers
        harness = OperatorHarness(await sidecars.listen(), names, kube)
        harness.heard = sidecars
        change(harness)
        await background.settle(60)
        await harness.sidecars.close()
        sidecars.server.close()
        return harness

    return asyncio.run(play())
