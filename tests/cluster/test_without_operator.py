"""A job's pods drain together over the job link alone. `make test-evictions` runs SIZE rounds of this."""

import contextlib
import os
import random
import re

import pytest

from tests.support.jobs import TOGETHER, agent, job, ours, template
from tests.support.namespace import JobNamespace
from tools.sandbox import cluster

pytestmark = pytest.mark.alone

ORDERS = ["stop-first", "delete-first"]


def gang(replicas, labels=None):
    annotations = ours(enabled="true", gang="true")
    return job(template(agent(TOGETHER)), replicas=replicas, annotations=annotations, labels=labels)


@pytest.fixture(scope="module", params=range(int(os.environ.get("SIZE") or 1)), ids="round-{}".format)
def training(tmp_path_factory):
    """A job for each test. All start before the operator stops, since it takes a while to come back."""
    jobs = {"eviction": gang(3), **{order: gang(2, {"stand-in/suspends": order}) for order in ORDERS}}
    with contextlib.ExitStack() as stack:
        namespaces = {}
        for name, body in jobs.items():
            namespace = stack.enter_context(contextlib.closing(JobNamespace(tmp_path_factory.mktemp(name))))
            namespaces[name] = namespace.submit(body)
        for name, body in jobs.items():
            namespaces[name].printing("training from step 0", body["spec"]["replicaSpecs"][0]["replicas"])
        with cluster.operator_stopped():
            yield namespaces


def assert_all_saved_the_same_step(pods):
    for pod in pods:
        pod.ends("interrupted", 143)
    saves = [re.findall(r"saved step (\d+) after 1 signal", pod.log) for pod in pods]
    assert len(saves[0]) == 1 and saves == [saves[0]] * len(pods), "\n".join(map(str, pods))


def test_an_eviction_of_any_pod_with_stop_100_ms_behind_saves_on_every_rank(training):
    pods = training["eviction"].pods(3)
    print("evicting", random.choice(pods).evict().name)
    assert_all_saved_the_same_step(pods)


@pytest.mark.long
@pytest.mark.parametrize("order", ORDERS)
def test_a_suspension_saves_on_every_rank_in_either_order_of_stop_and_deletion(training, order):
    training[order].suspend()
    assert_all_saved_the_same_step(training[order].pods(2))
