"""A namespace of one test's own. It follows every pod, so that logs and exit codes outlive the pods."""

import copy
import json
import secrets
from pathlib import Path

from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from tests.support.agent import PROGRAMS
from tests.support.closing import assert_clean_end
from tools.pod_watch import PodWatch, WatchedPod
from tools.sandbox import cluster
from tools.waiting import until


def claim_folder(claim):
    """It is on the node's disk. A job is rightly called unprotected under /run, which is in memory."""
    return f"/var/lib/kubelet/{claim}"


class Pod(WatchedPod):
    def __init__(self, namespace, body):
        super().__init__(body, namespace.folder)
        self.namespace = namespace

    def prints(self, text, times=1):
        self.namespace.wait(lambda: self.log.count(text) >= times, f"{times} x {text!r} from {self.name}")
        return self

    def notes(self, text):
        self.namespace.wait(lambda: text in self.timeline, f"{text!r} from the sidecar of {self.name}")
        return self

    def exec(self, *command, container="trainer"):
        return self.namespace.kubectl("exec", self.name, "-c", container, "--", *command)

    def delete(self, *options):
        self.namespace.kubectl("delete", "pod", self.name, "--wait=false", *options)
        return self

    def evict(self):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": self.name}}
        path = f"/api/v1/namespaces/{self.namespace.name}/pods/{self.name}/eviction"
        cluster.kubectl("create", "--raw", path, "-f", "-", body=eviction)
        return self

    def terminated(self):
        """The trainer's last state, once the pod has gone and its logs have ended."""
        self.namespace.wait(lambda: self.gone, f"{self.name} to go")
        self.await_logs()
        return self.status()["state"]["terminated"]

    def finished(self):
        """The same for a pod that ends by itself, and stays."""
        self.namespace.wait(lambda: self.ended, f"{self.name} to end")
        self.await_logs()
        return self.status()["state"]["terminated"]

    def ends(self, outcome, code):
        end = self.terminated()
        detail = assert_clean_end(self.log, end["exitCode"], outcome, code)
        record = json.loads(end["message"])
        assert (record["v"], record["outcome"], record["exit"], record["detail"]) == (
            1,
            outcome,
            code,
            detail,
        )
        return detail


class JobNamespace:
    def __init__(self, folder, labels=None, annotations=None):
        self.name, self.folder = f"test-{secrets.token_hex(4)}", Path(folder)
        metadata = {"name": self.name, "labels": labels or {}, "annotations": annotations or {}}
        programs = {path.name: path.read_text() for path in PROGRAMS.glob("*.py")}
        self.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata},
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "programs"}, "data": programs},
        )
        self.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=90s")
        self._watch = PodWatch(self.name, lambda body: Pod(self, body))

    def kubectl(self, *words, body=None):
        return cluster.kubectl("-n", self.name, *words, body=body)

    def get(self, *words):
        return cluster.get("-n", self.name, *words)

    def create(self, *objects):
        self.kubectl("create", "-f", "-", body={"apiVersion": "v1", "kind": "List", "items": objects})

    def admit(self, body, *options):
        """What the API server would store, and its warnings."""
        words = [
            "kubectl",
            "-n",
            self.name,
            "create",
            "-f",
            "-",
            "-o",
            "json",
            *(options or ["--dry-run=server"]),
        ]
        done = cluster.run(*words, stdin=json.dumps(body))
        return json.loads(done.stdout), done.stderr

    @property
    def volumes(self):
        """The test programs for /programs, and for /shared a folder that the pods have in common."""
        shared = {
            "name": "shared",
            "hostPath": {"path": f"/run/tests/{self.name}", "type": "DirectoryOrCreate"},
        }
        programs = {"name": "programs", "configMap": {"name": "programs", "defaultMode": 0o755}}
        return [shared, programs]

    def submit(self, job):
        job = copy.deepcopy(job)
        for group in job["spec"]["replicaSpecs"]:
            volumes = group["template"]["spec"].setdefault("volumes", [])
            volumes += [v for v in self.volumes if v["name"] not in [given["name"] for given in volumes]]
        self.create(job)
        return self

    def touch(self, name):
        cluster.on_node("touch", f"/run/tests/{self.name}/{name}")

    def suspend(self, suspended=True):
        self.change_job("/spec/runPolicy/suspend", suspended)

    def change_job(self, path, value):
        patch = [{"op": "add", "path": path, "value": value}]
        self.kubectl("patch", HYPERPOD.plural, "job", "--type=json", "--patch", json.dumps(patch))

    def delete_job(self):
        self.kubectl("delete", HYPERPOD.plural, "job")

    def wait(self, condition, what, seconds=240, period=0.05):
        def report():
            events = self.kubectl("get", "events", "--field-selector=type=Warning")
            return "\n".join([what, *map(str, self.seen), events])

        return until(condition, report, seconds, period)

    @property
    def seen(self):
        return self._watch.seen

    def pods(self, count):
        """The first `count` pods that ever appeared."""
        self.wait(lambda: len(self.seen) >= count, f"{count} pods")
        return self.seen[:count]

    def pod(self):
        return self.pods(1)[0]

    def printing(self, text, count=1):
        def found():
            return [pod for pod in self.seen if text in pod.log]

        self.wait(lambda: len(found()) >= count, f"{count} pods that print {text!r}")
        return found()

    def reaches(self, condition):
        self.kubectl("wait", f"--for=condition={condition}", f"{HYPERPOD.plural}/job", "--timeout=120s")
        return self

    def events(self, reason):
        return self.get("events", f"--field-selector=reason={reason}")["items"]

    def event(self, reason):
        """The one Event with this reason."""
        (event,) = self.wait(lambda: self.events(reason), f"an Event {reason}", period=0.5)
        return event

    def close(self):
        self._watch.close()
        for kinds in (
            ",".join(kind.plural for kind in KINDS.values()),
            "deployments,replicasets,statefulsets",
        ):
            cluster.run("kubectl", "-n", self.name, "delete", kinds, "--all", "--wait=false", check=False)
        cluster.kubectl("delete", "--raw", f"/api/v1/namespaces/{self.name}/pods?gracePeriodSeconds=1")
        cluster.kubectl("delete", "namespace", self.name, "--wait=false")
