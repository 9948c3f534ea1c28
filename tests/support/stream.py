"""A stream of pod creations through the real API server, while a test does something to the operator."""

import contextlib
import threading
from collections import Counter

from hyperpod_graceful.cluster.kube import ApiError, Kube
from hyperpod_graceful.injection.pod import is_injected
from tests.support.jobs import bare_pod, ours
from tools.waiting import until


@contextlib.contextmanager
def every_pod_injected(namespace):
    with pod_stream(namespace) as results:
        yield
    assert list(results) == ["injected"], results


@contextlib.contextmanager
def pod_stream(namespace):
    """Counts the pods that were injected, missed or refused."""
    kube, done, results = Kube.from_kubeconfig(), threading.Event(), Counter()
    pod = bare_pod(annotations=ours(enabled="true"))

    def create():
        while not done.wait(0.02):
            try:
                created = kube.send("POST", f"/api/v1/namespaces/{namespace.name}/pods", pod, dryRun="All")
                results["injected" if is_injected(created) else "missed"] += 1
            except ApiError as error:
                results[str(error)] += 1

    def flows():
        before = results.total()
        until(lambda: results.total() > before + 20, "the stream of pods")

    threads = [threading.Thread(target=create) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        flows()
        yield results
        flows()
    finally:
        done.set()
        for thread in threads:
            thread.join()
