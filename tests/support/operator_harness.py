"""The operator's controller, with simulated sidecars on loopback and an API server in memory."""

import asyncio
import contextlib
import copy
import json
import socket
import threading
import time
from dataclasses import replace

from hyperpod_graceful.cluster import background
from hyperpod_graceful.cluster.cache import ClusterCache
from hyperpod_graceful.cluster.events import Events
from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.cluster.lease import Lease
from hyperpod_graceful.controller.controller import Controller
from hyperpod_graceful.controller.sidecar_client import SidecarClient
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.model.config import Config
from hyperpod_graceful.model.jobs import Job, Namespace
from hyperpod_graceful.model.pods import Pod, SidecarAddress
from hyperpod_graceful.model.reports import read_report
from hyperpod_graceful.model.sidecar import SidecarSpec
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.records import PodReport

JOB = Job(HYPERPOD.name, "team", "job", "job-uid")
POD = Pod("team", "a", "uid-a", JOB.key, True, None, True, 0, None, None, ())


class MemoryKube(Kube):
    """Stores objects by path, and checks resource versions and preconditions."""

    def __init__(self):
        self.objects, self.writes = {}, []
        # By plural: the statuses that its next writes get. A negative one comes after the write is done.
        self.failures = {}
        self._lock = threading.Lock()

    def of_kind(self, plural):
        return [body for path, body in list(self.objects.items()) if path.split("/")[-2] == plural]

    def put(self, path, body):
        self.writes.append(path)
        body = json.loads(json.dumps(body))
        body["metadata"].setdefault("uid", path)
        self.objects[path] = {
            **body,
            "metadata": {**body["metadata"], "resourceVersion": str(len(self.writes))},
        }

    def send(self, method, path, body, timeout=10, **query):
        if method == "GET" and (plural := path.split("/")[-1]) in ("events", "jobreports", "pods"):
            return {"metadata": {}, "items": copy.deepcopy(self.of_kind(plural))}
        path = f"{path}/{body['metadata']['name']}" if method == "POST" else path
        failures = self.failures.get(path.split("/")[-2]) if method != "GET" else None
        failure = failures.pop(0) if failures else None
        with self._lock:
            if failure is None or failure < 0:
                self._apply(method, path, body)
            if failure is not None:
                raise ApiError(abs(failure), "a simulated failure")
            return copy.deepcopy(self.objects.get(path))

    def _apply(self, method, path, body):
        found = self.objects.get(path)
        if method != "POST" and not found:
            raise ApiError(404, "not found")
        if method == "DELETE":
            if not body["preconditions"].items() <= found["metadata"].items():
                raise ApiError(409, "a precondition failed")
            del self.objects[path]
        elif method != "GET":
            if found and found["metadata"]["resourceVersion"] != body["metadata"].get("resourceVersion"):
                raise ApiError(409, "conflict")
            self.put(path, body)


class SimulatedSidecars:
    """One listener for them all. A request's token tells which pod it is for."""

    def __init__(self):
        self.questions, self.notices, self.saves = [], [], []
        self.reports = {}  # by pod; the others have nothing to report yet
        self.polls = 0  # requests for a report
        self.answers = {}  # by pod: raw HTTP answers that come before the usual ones

    async def listen(self):
        # Not `start_server`, which leaks a connection if it is stopped just after accepting it.
        self._listener, self._connections = socket.create_server(("127.0.0.1", 0), backlog=2048), {}
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)
        return self._listener.getsockname()[1]

    async def close(self):
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        await cancel(self._connections.values())
        for connection in self._connections:
            connection.close()

    def _accept(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                connection = self._listener.accept()[0]
                self._connections[connection] = asyncio.create_task(self._answer(connection))

    async def _answer(self, connection):
        reader, writer = await asyncio.open_connection(sock=connection)
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            await self._answer_request(reader, writer)

    async def _answer_request(self, reader, writer):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.lower().split(": ", 1) for line in lines)
        pod = headers["authorization"].removeprefix("bearer ")
        route, sent = first.split()[1], await reader.readexactly(int(headers.get("content-length", 0)))
        answer = http_answer({"v": 1, "delivered": True})
        if route == "/v1/notice":
            self.notices.append((pod, json.loads(sent), time.time()))
        elif route == "/v1/state":
            self.questions.append(pod)
            answer = http_answer({"v": 1, "agent": "patched", "training": None if "spare" in pod else "0/2"})
        elif route == "/v1/report":
            self.polls += 1
            answer = http_answer(codec.to_json(self.reports.get(pod, PodReport())))
        else:
            self.saves.append((pod, json.loads(sent)))
        writer.write(self.answers[pod].pop(0) if self.answers.get(pod) and route != "/v1/report" else answer)


def http_answer(body, status=200, header="Server: simulated"):
    text = json.dumps(body)
    return f"HTTP/1.1 {status} -\r\n{header}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


class OperatorHarness:
    """One replica. It holds the Lease unless another, on the same `kube`, already does."""

    def __init__(self, port, names, kube=None, job=JOB, identity="replica", **config):
        self.kube = kube or MemoryKube()
        self.cache, self.sidecars = ClusterCache(self.kube, 30), SidecarClient()
        self.cache.namespaces[job.namespace] = Namespace({}, {})
        self.lease = Lease(self.kube, "system", "name", identity)
        self.lease.contend()
        config = Config("system", "name", SidecarSpec("ours:1"), **config)
        self.controller = Controller(config, self.cache, Events(self.kube), self.sidecars, self.lease)
        self.job, self.pods, self._url = job, {}, f"http://127.0.0.1:{port}"
        self.change_job()
        for name in names:
            self.change(name)

    def change_job(self, deleted=False, **fields):
        self.job = replace(self.job, **fields)
        self.controller.job_changed(self.job, deleted)

    def change(self, name, deleted=False, **fields):
        new = {
            "name": name,
            "uid": f"uid-{name}",
            "address": SidecarAddress(self._url, name),
            "node": f"node-{name}",
        }
        pod = self.pods.get(name) or replace(POD, namespace=self.job.namespace, job=self.job.key, **new)
        self.pods[name] = replace(pod, **fields)
        self.controller.pod_changed(self.pods[name], {}, deleted)

    def events(self, reason):
        return [event for event in self.kube.of_kind("events") if event["reason"] == reason]

    async def report_when(self, condition):
        def found():
            return next(filter(condition, map(read_report, self.kube.of_kind("jobreports"))), None)

        return await eventually(found)


async def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition was never met"
        await asyncio.sleep(0.01)
    return result


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def play(scenario):
    """Runs `scenario(start, sidecars)`, where `start(names, ...)` gives another replica's harness."""

    async def run():
        sidecars, started = SimulatedSidecars(), []
        port = await sidecars.listen()

        def start(*arguments, **options):
            started.append(OperatorHarness(port, *arguments, **options))
            return started[-1]

        try:
            return await scenario(start, sidecars)
        finally:
            await cancel(asyncio.all_tasks() - {asyncio.current_task()})
            for harness in started:
                await harness.sidecars.close()
            await sidecars.close()

    return asyncio.run(run())


def after(change, names=("a", "b", "spare"), kube=None, job=JOB, **answers):
    """The harness, with what its sidecars `heard`, once the notices and Events of `change` are done."""

    async def scenario(start, sidecars):
        sidecars.answers = answers
        harness = start(names, kube, job)
        harness.heard = sidecars
        await harness.controller.reporter.close(0)
        change(harness)
        await background.settle(60)
        return harness

    return play(scenario)
