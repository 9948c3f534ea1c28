"""One job's life: pods, /start, /status, /stop, retries, resizing, suspension and clean-up."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime, timezone

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.model.names import Json
from tools.stand_in import workloads

PERIOD = 0.2
STOP_DELAY = 0.1  # from a pod's deletion to /stop, as in a public log of the real operator
SILENT_SECONDS = 30  # an agent that does not answer for this long has faulted


def terminating(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


@dataclass
class Attempt:
    pods: list[Json]
    answered: dict[str, float]  # when each pod's agent last did, by the pod's uid
    deletion_seen: threading.Event = field(default_factory=threading.Event)
    over: bool = False


class Controller:
    def __init__(self, kube: Kube, job: Json) -> None:
        self.kube, self.job, self.deleted = kube, job, False
        self.namespace, self.name = job["metadata"]["namespace"], job["metadata"]["name"]
        self.applied: dict[str, int] | None = None  # the sizes that the workloads have
        self.attempt = Attempt([], {}, over=True)
        self.ending = threading.Lock()  # the polling thread and a deletion's timer can both end an attempt
        self.faults = 0
        self.finished_at: float | None = None
        self.conditions: dict[str, bool] = {}
        self.published: dict[str, bool] = {}

    @property
    def policy(self) -> Json:
        return self.job["spec"].get("runPolicy") or {}

    def choice(self, key: str) -> object:
        return self.job["metadata"].get("labels", {}).get(f"stand-in/{key}")

    def run(self) -> None:
        while True:
            try:
                if self.deleted:
                    self.attempt.over = True
                    return workloads.delete(self.kube, self.job)
                self.step()
                self.publish()
            except ApiError as error:
                if error.status == 422:
                    print(f"stand-in: job {self.name}: {error}", file=sys.stderr)
                    return None
            time.sleep(PERIOD)

    def step(self) -> None:
        if self.finished_at is not None:
            self.clean_up(self.finished_at)
            return
        selector = f"{HYPERPOD.pod_label}={self.name}"
        pods = self.kube.get(f"/api/v1/namespaces/{self.namespace}/pods", labelSelector=selector)["items"]
        if self.policy.get("suspend"):
            self.suspend()
            return
        if "Suspended" in self.conditions:
            self.conditions["Suspended"] = False
        if self.applied != workloads.sizes(self.job):
            self.resize(pods)
        elif not self.attempt.over:
            self.poll(self.attempt, pods)
        elif self.finished_at is None:  # a deletion's timer may have failed the job just now
            self.start(pods)

    def suspend(self) -> None:
        attempt = self.attempt
        order = self.choice("suspends") if self.end(attempt) else None
        if order == "stop-first":
            self.call_all(attempt.pods, "POST", "stop")
        if self.applied:
            workloads.delete(self.kube, self.job)
        if order == "delete-first" and attempt.deletion_seen.wait(SILENT_SECONDS):
            time.sleep(STOP_DELAY)
            self.call_all(attempt.pods, "POST", "stop")
        self.applied = None
        self.conditions.update(Suspended=True, Running=False, PodsRunning=False)

    def resize(self, pods: list[Json]) -> None:
        """The workers stop gracefully first, and surplus pods are deleted afterwards."""
        if self.end(self.attempt):
            timeout = self.job["spec"].get("elasticPolicy", {}).get("gracefulShutdownTimeoutInSeconds", 30)
            self.call_all(pods, "POST", "stop", {"is_graceful": True, "timeout": timeout})
        if not {"running", "stopping"} & set(self.states(pods)):
            workloads.apply(self.kube, self.job)
            self.applied = workloads.sizes(self.job)
            self.conditions["Created"] = True

    def start(self, pods: list[Json]) -> None:
        chosen = []
        for group in self.job["spec"]["replicaSpecs"]:
            own = [p for p in pods if p["metadata"]["labels"][workloads.GROUP_LABEL] == group["name"]]
            own = sorted((p for p in own if not terminating(p)), key=workloads.seniority)
            wanted, spares = group.get("replicas", 1), group.get("spares", 0)
            ready = [pod for pod, state in zip(own, self.states(own), strict=True) if state == "ready"]
            # After a fault a spare steps in, and nobody waits for its replacement.
            if len(ready) < wanted + (0 if self.faults else spares) or len(own) > wanted + spares:
                return
            chosen += ready[:wanted]
        addresses = [{"rank": rank, "ip": pod["status"]["podIP"]} for rank, pod in enumerate(chosen)]
        body: Json = {"nnodes": len(chosen), "faultCount": self.faults, "rankIps": addresses}
        body.update(master_addr=addresses[0]["ip"], master_port="23456", ipVersion=str(time.time_ns()))
        self.attempt = Attempt(chosen, {pod["metadata"]["uid"]: time.monotonic() for pod in chosen})
        for rank, pod in enumerate(chosen):
            self.call(pod, "POST", "start", {**body, "rank": rank})
        self.conditions.update(PodsRunning=True, Running=True)

    def poll(self, attempt: Attempt, pods: list[Json]) -> None:
        members = [pod for pod in pods if pod["metadata"]["uid"] in attempt.answered]
        for pod in filter(terminating, members):  # in case the watch was down
            self.pod_terminating(pod)
        states, now = self.states(members), time.monotonic()
        attempt.answered.update(
            {p["metadata"]["uid"]: now for p, s in zip(members, states, strict=True) if s}
        )
        lost = len(members) < len(attempt.pods) or now - min(attempt.answered.values()) > SILENT_SECONDS
        if lost or {"faulted", "ready"} & set(states):  # ready means that its container was restarted
            self.fault(attempt, members)
        elif set(states) == {"completed"} and self.end(attempt):
            self.finish("Completed")

    def pod_terminating(self, pod: Json) -> None:
        attempt = self.attempt
        if pod["metadata"]["uid"] in attempt.answered and not attempt.deletion_seen.is_set():
            attempt.deletion_seen.set()
            if self.choice("sees-deletion") != "late":
                threading.Timer(STOP_DELAY, self.fault, (attempt, attempt.pods)).start()

    def fault(self, attempt: Attempt, pods: list[Json]) -> None:
        with self.ending:
            if attempt.over:
                return
            self.call_all(pods, "POST", "stop")  # also to one that is terminating
            self.faults += 1
            self.conditions["Faulted"] = True
            if self.faults > self.policy.get("jobMaxRetryCount", 0):
                self.finish("Failed")
            attempt.over = True

    def end(self, attempt: Attempt) -> bool:
        """Ends it with no fault. False if it was over already."""
        with self.ending:
            was_running, attempt.over = not attempt.over, True
        return was_running

    def finish(self, condition: str) -> None:
        self.conditions[condition] = True  # and Running stays true
        self.finished_at = time.monotonic()

    def clean_up(self, finished_at: float) -> None:
        cleans = self.policy.get("cleanPodPolicy", "All")
        if self.applied and (
            cleans == "All" or (cleans == "OnlyComplete" and "Completed" in self.conditions)
        ):
            workloads.delete(self.kube, self.job)
            self.applied = None
        if time.monotonic() - finished_at >= self.policy.get("ttlSecondsAfterFinished", float("inf")):
            self.kube.send("DELETE", HYPERPOD.path(self.namespace, self.name), None)

    def publish(self) -> None:
        conditions = dict(self.conditions)
        if conditions != self.published:
            now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
            listed = [{"type": k, "status": str(v), "lastTransitionTime": now} for k, v in conditions.items()]
            path = HYPERPOD.path(self.namespace, self.name)
            self.kube.send("PUT", f"{path}/status", {**self.kube.get(path), "status": {"conditions": listed}})
            self.published = conditions

    def states(self, pods: list[Json]) -> list[str | None]:
        return [json.loads(text)["status"] if text else None for text in self.call_all(pods, "GET", "status")]

    def call_all(
        self, pods: list[Json], method: str, route: str, body: Json | None = None
    ) -> list[str | None]:
        with ThreadPoolExecutor() as threads:
            return list(threads.map(lambda pod: self.call(pod, method, route, body), pods))

    def call(self, pod: Json, method: str, route: str, body: Json | None = None) -> str | None:
        """To port 8080 at the pod's IP. The API server relays it, since on kind we have no route there."""
        if pod["status"].get("phase") != "Running":
            return None
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod['metadata']['name']}:8080/proxy/{route}"
        try:
            return self.kube.text(method, path, body, 2)
        except ApiError:
            return None
