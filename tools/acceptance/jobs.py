"""The small CPU jobs that the checks submit. Each is deleted when its check ends, however that ends."""

import contextlib
import json
import re
import secrets
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.kinds.kind import Kind
from hyperpod_graceful.model.names import PREFIX, Json
from tools.pod_watch import TRAINER, PodWatch, WatchedPod
from tools.waiting import until

T = TypeVar("T")

PROGRAMS = Path(__file__).with_name("programs")
MOUNT = "/acceptance"
LABEL = "hyperpod-graceful-acceptance"


class CheckFailed(Exception):
    """Says what was seen. `Job.submitted` adds the pods' logs."""

    logs = ""


@dataclass(frozen=True)
class Target:
    """The user's cluster, as their options describe it."""

    namespace: str
    image: str
    claim: str = ""
    queue: str = ""
    node_selector: dict[str, str] = field(default_factory=dict)
    drain_seconds: int = 180
    timeout: float = 900  # for each wait, which may include a queue and an image pull
    kind: Kind = HYPERPOD

    @property
    def resource(self) -> str:
        return f"{self.kind.plural}.{self.kind.api_group}"

    def kubectl(self, *words: str, body: Json | None = None) -> str:
        command = ["kubectl", "--namespace", self.namespace, *words]
        done = subprocess.run(command, input=json.dumps(body) if body else "", text=True, capture_output=True)
        if done.returncode:
            raise CheckFailed(f"kubectl {words[0]}: {done.stderr.strip()}")
        return done.stdout


def program(name: str, *arguments: object) -> list[str]:
    """The launcher's arguments for one of our programs. It travels in the job, so nothing else is created."""
    return ["--no-python", "python", "-c", (PROGRAMS / name).read_text(), *map(str, arguments)]


def build(target: Target, name: str, words: list[str], replicas: int, settings: dict[str, str]) -> Json:
    trainer: Json = {
        "name": TRAINER,
        "image": target.image,
        "command": [target.kind.launcher, "--nproc_per_node=1", *words],
        "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}, {"name": "OMP_NUM_THREADS", "value": "1"}],
        "resources": {"requests": {"cpu": "250m", "memory": "1Gi"}},
    }
    spec: Json = {"containers": [trainer], "nodeSelector": target.node_selector}
    if settings.get("checkpoint") == "auto":
        trainer["volumeMounts"] = [{"name": "shared", "mountPath": MOUNT}]
        spec["volumes"] = [{"name": "shared", "persistentVolumeClaim": {"claimName": target.claim}}]
    # Every setting is given, so that the namespace's and the chart's defaults do not change the result.
    settings = {
        "enabled": "true",
        "gang": "false",
        "checkpoint": "off",
        "drain-signal": "SIGTERM",
        **settings,
    }
    queue = {"kueue.x-k8s.io/queue-name": target.queue} if target.queue else {}
    annotations = {PREFIX + key: value for key, value in settings.items()}
    metadata = {"name": name, "labels": {LABEL: "true", **queue}, "annotations": annotations}
    if target.kind is not HYPERPOD:
        return target.kind.build_job(metadata, spec)  # of one pod
    return {
        "apiVersion": HYPERPOD.api_version,
        "kind": HYPERPOD.name,
        "metadata": metadata,
        "spec": {
            "nprocPerNode": "1",
            "replicaSpecs": [{"name": "pods", "replicas": replicas, "template": {"spec": spec}}],
            "runPolicy": {"cleanPodPolicy": "All", "jobMaxRetryCount": 3},
        },
    }


def lines(pod: WatchedPod) -> list[str]:
    """Checks look for whole lines, because the agent also logs the program's source."""
    return pod.log.splitlines()


def steps_run(pods: Iterable[WatchedPod], rank: int = 0) -> list[int]:
    """The steps that trainer.py's rank ran in all these pods, sorted. One that ran twice is there twice."""
    line = re.compile(rf"trainer: rank {rank} of \d+ ran step (\d+)\n")
    return sorted(int(step) for pod in pods for step in line.findall(pod.log))


class Job:
    def __init__(self, target: Target, name: str, watch: PodWatch[WatchedPod]) -> None:
        self._target, self.name, self._watch = target, name, watch

    @classmethod
    @contextlib.contextmanager
    def submitted(
        cls, target: Target, words: list[str], replicas: int, settings: dict[str, str]
    ) -> Iterator["Job"]:
        name = f"acceptance-{secrets.token_hex(3)}"
        with tempfile.TemporaryDirectory() as folder:
            watch = PodWatch(
                target.namespace,
                lambda body: WatchedPod(body, Path(folder)),
                f"{target.kind.pod_label}={name}",
            )
            job = cls(target, name, watch)
            try:
                target.kubectl("create", "-f", "-", body=build(target, name, words, replicas, settings))
                yield job
            except CheckFailed as failure:
                failure.logs = "\n".join([job.conditions(), *map(str, job.pods)])
                raise
            finally:
                watch.close()
                job.delete()

    @property
    def pods(self) -> list[WatchedPod]:
        return self._watch.seen

    def wait(self, condition: Callable[[], T | None], what: str) -> T:
        try:
            return until(condition, what, self._target.timeout, 0.2)
        except AssertionError as error:
            raise CheckFailed(str(error)) from None

    def printing(self, line: str, count: int) -> list[WatchedPod]:
        def found() -> list[WatchedPod] | None:
            pods = [pod for pod in self.pods if line in lines(pod)]
            return pods if len(pods) >= count else None

        return self.wait(found, f"{count} pod(s) to print {line!r}")

    def ending(self, pod: WatchedPod) -> str:
        """Waits until the pod has gone, and gives its outcome and exit code, such as "completed 0"."""
        self.wait(lambda: pod.gone, f"pod {pod.name} to go")
        pod.await_logs()
        end = pod.status().get("state", {}).get("terminated", {})
        outcome = re.search(r"\[hyperpod-graceful\] outcome=(\S+)", pod.log)
        return f"{outcome[1] if outcome else 'no outcome'} {end.get('exitCode', 'and no exit code')}"

    def conditions(self) -> str:
        path = "{range .status.conditions[*]}{.type}={.status} {.message}; {end}"
        with contextlib.suppress(CheckFailed):
            return "job: " + self._target.kubectl(
                "get", self._target.resource, self.name, "-o", f"jsonpath={path}"
            )
        return "job: not found"

    def evict(self, pod: WatchedPod) -> None:
        # The pod sees no difference from an eviction, and few users have the right to create one.
        self._target.kubectl("delete", "pod", pod.name, "--wait=false")

    def suspend(self) -> None:
        patch = json.dumps({"spec": {"runPolicy": {"suspend": True}}})
        self._target.kubectl("patch", self._target.resource, self.name, "--type=merge", "--patch", patch)

    def delete(self) -> None:
        self._target.kubectl("delete", self._target.resource, self.name, "--ignore-not-found", "--wait=false")
