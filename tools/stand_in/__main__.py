"""A stand-in for AWS's closed-source training operator. It does only what is publicly known of it.

Where that is uncertain, a label on the job chooses:

    stand-in/workload: StatefulSet     pods come from a StatefulSet, not a Deployment
    stand-in/sees-deletion: late       a deleted pod is a fault only once it is gone, not at once
    stand-in/suspends: stop-first      /stop comes before the pods of a suspended job are deleted
    stand-in/ignore: "true"            the job is left alone
"""

import contextlib
import threading
import time

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.model.names import JOB_API_VERSION, JOB_PLURAL
from tools.stand_in.controller import PERIOD, Controller

kube = Kube.from_kubeconfig()
controllers: dict[str, Controller] = {}
while True:
    with contextlib.suppress(ApiError):  # the API server or the CRD is away
        listed = kube.get(f"/apis/{JOB_API_VERSION}/{JOB_PLURAL}", labelSelector="!stand-in/ignore")["items"]
        jobs = {job["metadata"]["uid"]: job for job in listed}
        for uid in [uid for uid in controllers if uid not in jobs]:
            controllers.pop(uid).deleted = True
        for uid, job in jobs.items():
            if uid not in controllers:
                controllers[uid] = Controller(kube, job)
                threading.Thread(target=controllers[uid].run, daemon=True).start()
            controllers[uid].job = job
    time.sleep(PERIOD)
