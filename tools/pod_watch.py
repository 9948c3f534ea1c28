"""Follows a namespace's pods with kubectl, so that their logs and exit codes outlive them."""

import json
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Generic, TypeVar
from urllib.parse import urlencode

from hyperpod_graceful.model.names import SIDECAR, Json

TRAINER = "trainer"


class WatchedPod:
    """One pod, by its uid: a StatefulSet gives its replacement the same name."""

    def __init__(self, body: Json, folder: Path) -> None:
        self.body, self.gone = body, False
        self.name: str = body["metadata"]["name"]
        names = [container["name"] for container in body["spec"]["containers"]]
        self.trainer: str = TRAINER if TRAINER in names else names[0]
        self.deletion_grace: int | None = None  # the first one; the kubelet's last deletion sets it to 0
        self._folder = folder
        self._followers: dict[tuple[str, str], tuple[Path, subprocess.Popen[bytes]]] = {}

    def update(self, body: Json) -> None:
        self.body = body
        if self.deletion_grace is None:
            self.deletion_grace = body["metadata"].get("deletionGracePeriodSeconds")
        for name in (self.trainer, SIDECAR):
            status = self.status(name)
            # A pod that ends for good may do so before it is seen running.
            has_log = "running" in status.get("state", {}) or (self.ended and "containerID" in status)
            if has_log and (name, status["containerID"]) not in self._followers:
                self._followers[name, status["containerID"]] = self._follow(name)

    def _follow(self, container: str) -> tuple[Path, subprocess.Popen[bytes]]:
        metadata = self.body["metadata"]
        path = self._folder / f"{self.name}.{metadata['uid'][:8]}.{container}.{len(self._followers)}.log"
        # With no -c for the trainer, because its log has to be what plain `kubectl logs POD` shows.
        command = ["kubectl", "-n", metadata["namespace"], "logs", "-f", self.name]
        command += ["-c", container] if container == SIDECAR else []
        with path.open("w") as file:
            return path, subprocess.Popen(command, stdout=file, stderr=subprocess.DEVNULL)

    @property
    def ended(self) -> bool:
        return self.body.get("status", {}).get("phase") in ("Succeeded", "Failed")

    def status(self, name: str | None = None) -> Json:
        name = name or self.trainer
        status = self.body.get("status", {})
        statuses = [*status.get("containerStatuses", []), *status.get("initContainerStatuses", [])]
        return next((each for each in statuses if each["name"] == name), {})

    @property
    def log(self) -> str:
        return self._text(self.trainer)

    @property
    def timeline(self) -> str:
        return self._text(SIDECAR)

    def _text(self, container: str) -> str:
        paths = [path for (name, _), (path, _) in list(self._followers.items()) if name == container]
        return "".join(path.read_text(errors="replace") for path in paths)

    def await_logs(self) -> None:
        for _, follower in list(self._followers.values()):
            follower.wait(30)

    def close(self) -> None:
        for _, follower in self._followers.values():
            follower.kill()
            follower.wait()

    def __str__(self) -> str:
        states = [self.status(name).get("state") for name in (self.trainer, SIDECAR)]
        conditions = self.body.get("status", {}).get("conditions", [])
        messages = [condition["message"] for condition in conditions if "message" in condition]
        log = [line[:300] for line in self.log.splitlines() if "GET /status" not in line][-25:]
        return "\n".join([f"pod {self.name} {states}", *messages, *log, self.timeline])


P = TypeVar("P", bound=WatchedPod)


class PodWatch(Generic[P]):
    def __init__(self, namespace: str, make_pod: Callable[[Json], P], selector: str = "") -> None:
        self._make_pod = make_pod
        self._pods: dict[str, P] = {}
        query = urlencode({"watch": 1, "resourceVersion": 0, "labelSelector": selector})
        path = f"/api/v1/namespaces/{namespace}/pods?{query}"
        command = ["kubectl", "get", "--raw", path]
        self._kubectl = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self._reader = threading.Thread(target=self._read, args=(self._kubectl.stdout,), daemon=True)
        self._reader.start()

    @property
    def seen(self) -> list[P]:
        """Every pod that ever appeared, in that order."""
        return list(self._pods.values())

    def _read(self, lines: IO[bytes]) -> None:
        with lines:
            for line in lines:
                if not line.endswith(b"\n"):  # kubectl was killed in mid-line
                    return
                event = json.loads(line)
                if uid := event["object"]["metadata"].get("uid"):
                    pod = self._pods.get(uid) or self._pods.setdefault(uid, self._make_pod(event["object"]))
                    pod.update(event["object"])
                    pod.gone = event["type"] == "DELETED"

    def close(self) -> None:
        self._kubectl.kill()
        self._kubectl.wait()
        self._reader.join()
        for pod in self.seen:
            pod.close()
