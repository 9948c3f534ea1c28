"""One function for each assumption. It returns what it saw, or raises CheckFailed or Skipped."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.model.names import SIDECAR
from tools.acceptance.jobs import MOUNT, CheckFailed, Job, Target, lines, program, steps_run
from tools.pod_watch import WatchedPod

_STEPS = 80
_GANG = {"gang": "true", "drain-timeout": "60"}
# The checks that are not listed here are of a HyperPodPyTorchJob.
KIND_OF_CHECK = {kind.name.lower(): kind for kind in KINDS.values() if not kind.has_agent}


class Skipped(Exception):
    """Says what the check needs."""


def native_sidecar(target: Target) -> str:
    with Job.submitted(target, program("worker.py", 0, 5), 1, {}) as job:
        pod = job.wait(lambda: job.pods, "the job's pod")[0]
        sidecars = [each for each in pod.body["spec"].get("initContainers", []) if each["name"] == SIDECAR]
        if not sidecars:
            raise CheckFailed(
                f"the pod was not injected: run `hyperpod-graceful doctor -n {target.namespace}`"
            )
        if sidecars[0].get("restartPolicy") != "Always":
            raise CheckFailed("something removed restartPolicy from our sidecar")
        _expect_ending(job, pod, "completed 0")
        owner = pod.body["metadata"].get("ownerReferences", [{"kind": "nothing"}])[0]["kind"]
        version = sidecars[0]["image"].rsplit("/", 1)[-1]
        return f"the job completed and its pod was removed; pods are owned by {owner}; we run {version}"


def deletion_grace(target: Target) -> str:
    with Job.submitted(target, program("worker.py", 2), 1, {"drain-timeout": "120"}) as job:
        (pod,) = job.printing("worker: training", 1)
        job.delete()
        _expect_saved(job, [pod])
        return f"a deleted job's pod got its whole grace period of {pod.deletion_grace} s"


def suspension(target: Target) -> str:
    """The order is read from a stock agent, since ours hides it by draining either way."""
    with Job.submitted(target, program("worker.py", 2), 1, {"enabled": "false"}) as job:
        (pod,) = job.printing("worker: training", 1)
        job.suspend()
        job.ending(pod)
        order = order_of_suspension(pod.log)
    with Job.submitted(target, program("worker.py", 5), 2, _GANG) as job:
        pods = job.printing("worker: training", 2)
        job.suspend()
        _expect_saved(job, pods)
        return f"{order}; with gang, both pods saved"


def order_of_suspension(log: str) -> str:
    if "worker: got SIGUSR1" in log:
        return "a graceful /stop came before the deletion"
    if "worker: got SIGTERM" in log:
        return "the deletion came first"
    if "POST /stop" in log:  # a plain one is SIGKILL, so the worker says nothing
        return "/stop came before the deletion"
    raise CheckFailed("the stock pod's worker saw neither SIGTERM nor /stop")


def long_drain(target: Target) -> str:
    seconds = target.drain_seconds
    target = replace(target, timeout=target.timeout + seconds)
    settings = {**_GANG, "drain-timeout": str(seconds + 60)}
    with Job.submitted(target, program("worker.py", seconds), 2, settings) as job:
        evicted, peer = job.printing("worker: training", 2)
        job.evict(evicted)
        _expect_saved(job, [evicted])
        job.wait(lambda: "worker: saved" in lines(peer) or peer.gone, "the other pod's save")
        if "worker: saved" not in lines(peer):
            raise CheckFailed(f"the other pod was removed before it had saved: {job.ending(peer)}")
        job.wait(lambda: sum(lines(pod).count("worker: training") for pod in job.pods) >= 4, "a new attempt")
        kept = "was replaced" if peer.gone else "was kept"
        return f"both pods took {seconds} s to save, and the job then restarted; the healthy pod {kept}"


def preemption(target: Target) -> str:
    if not target.claim:
        raise Skipped("it needs CLAIM, a PersistentVolumeClaim that two pods can write")
    words = program("trainer.py", f"{MOUNT}/hyperpod-graceful-{secrets.token_hex(3)}", _STEPS, "--clean")
    with Job.submitted(target, words, 2, {**_GANG, "checkpoint": "auto"}) as job:
        (evicted,) = job.printing("trainer: rank 0 of 2 ran step 3", 1)
        job.evict(evicted)
        _expect_ending(job, evicted, "interrupted 143")
        for pod in job.printing("trainer: finished", 2):
            _expect_ending(job, pod, "completed 0")
        for rank in (0, 1):
            if (steps := steps_run(job.pods, rank)) != list(range(1, _STEPS + 1)):
                raise CheckFailed(f"rank {rank} ran {len(steps)} steps for a job of {_STEPS}")
        last = max(steps_run([evicted]))
        return f"a pod was deleted at step {last}, and each of the {_STEPS} steps ran once"


def eviction(target: Target) -> str:
    """For the kinds that have no agent. Their controllers take exit code 0 for the job's success."""
    with Job.submitted(target, program("worker.py", 2), 1, {"drain-timeout": "120"}) as job:
        (pod,) = job.printing("worker: training", 1)
        job.evict(pod)
        _expect_saved(job, [pod])
        job.printing("worker: training", 2)
        return f"a deleted pod of a {target.kind.name} saved and exited with 143, and its replacement trained"


def _expect_ending(job: Job, pod: WatchedPod, wanted: str) -> None:
    if (ending := job.ending(pod)) != wanted:
        raise CheckFailed(f"pod {pod.name} ended {ending}, and not {wanted}")


def _expect_saved(job: Job, pods: list[WatchedPod]) -> None:
    for pod in pods:
        job.ending(pod)
        wanted = pod.body["spec"]["terminationGracePeriodSeconds"]
        if (pod.deletion_grace or 0) < wanted:
            raise CheckFailed(
                f"pod {pod.name} was deleted with {pod.deletion_grace} s of its {wanted} s of grace"
            )
        if "worker: saved" not in lines(pod):
            raise CheckFailed(f"the worker in pod {pod.name} did not finish its save")
        _expect_ending(job, pod, "interrupted 143")


CHECKS: dict[str, Callable[[Target], str]] = {
    "native-sidecar": native_sidecar,
    "deletion-grace": deletion_grace,
    "suspension": suspension,
    "long-drain": long_drain,
    "preemption": preemption,
    **dict.fromkeys(KIND_OF_CHECK, eviction),
}
