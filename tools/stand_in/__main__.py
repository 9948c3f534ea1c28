"""A stand-in for AWS's closed-source training operator. It does only what is publicly known of it.

Pods come from a StatefulSet, or from a Deployment with `runPolicy.workloadMode: Deployment`. When one of
an attempt's pods is deleted, every agent gets /stop 100 ms later.

Where the real operator's behaviour is unknown, a label on the job chooses:

    stand-in/sees-deletion: late       a deleted pod is a fault only once it is gone
    stand-in/suspends: stop-first      a suspension sends /stop, and then deletes the pods
    stand-in/suspends: delete-first    it deletes the pods, and then sends /stop; by default it sends none
    stand-in/ignore: "true"            the job is left alone

The stand-ins for the controllers of the other kinds of job run in this process too.
"""

import contextlib
import threading
import time

import urllib3
from kubernetes import client, config, watch

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from tools.stand_in import job_set, pytorch_job, train_job
from tools.stand_in.controller import PERIOD, Controller, terminating
from tools.stand_in.workloads import GROUP_LABEL

OTHER_KINDS = {
    "PyTorchJob": pytorch_job.reconcile,
    "TrainJob": train_job.reconcile,
    "JobSet": job_set.reconcile,
}
_OTHER_KINDS_PERIOD = 0.5


def follow_jobs(kube: Kube, controllers: dict[str, Controller]) -> None:
    listed = kube.get(f"/apis/{HYPERPOD.api_version}/{HYPERPOD.plural}", labelSelector="!stand-in/ignore")[
        "items"
    ]
    jobs = {job["metadata"]["uid"]: job for job in listed}
    for uid in [uid for uid in controllers if uid not in jobs]:
        controllers.pop(uid).deleted = True
    for uid, job in jobs.items():
        if uid not in controllers:
            controllers[uid] = Controller(kube, job)
            threading.Thread(target=controllers[uid].run, daemon=True).start()
        controllers[uid].job = job


def watch_deletions(controllers: dict[str, Controller]) -> None:
    """Polling would see a deletion too late to time /stop from it."""
    list_pods = client.CoreV1Api(config.new_client_from_config()).list_pod_for_all_namespaces
    while True:
        with contextlib.suppress(client.ApiException, urllib3.exceptions.HTTPError):
            for event in watch.Watch().stream(list_pods, label_selector=GROUP_LABEL):
                if terminating(pod := event["raw_object"]):
                    for controller in list(controllers.values()):
                        controller.pod_terminating(pod)
        time.sleep(PERIOD)


def reconcile_other_kinds(kube: Kube) -> None:
    while True:
        for name, reconcile in OTHER_KINDS.items():
            with contextlib.suppress(ApiError):
                for job in kube.get(KINDS[name].path(), labelSelector="!stand-in/ignore")["items"]:
                    with contextlib.suppress(ApiError):  # its namespace may be on its way out
                        reconcile(kube, job)
        time.sleep(_OTHER_KINDS_PERIOD)


def main() -> None:
    kube = Kube.from_kubeconfig()
    controllers: dict[str, Controller] = {}
    threading.Thread(target=watch_deletions, args=(controllers,), daemon=True).start()
    threading.Thread(target=reconcile_other_kinds, args=(kube,), daemon=True).start()
    while True:
        with contextlib.suppress(ApiError):  # the API server or the CRD is away
            follow_jobs(kube, controllers)
        time.sleep(PERIOD)


main()
