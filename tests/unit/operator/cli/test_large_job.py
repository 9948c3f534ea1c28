"""How `status` reads the pods of a large job."""

import pytest

from hyperpod_graceful.model.jobs import JobKey
from hyperpod_graceful.status.pods import MOST_SINGLE_READS, read_pods
from hyperpod_graceful_patch.variables import TRAINER

JOB = JobKey("HyperPodPyTorchJob", "team", "llama")
QUIET = ("2/2", "Running", "0")
ODD = [("2/2", "Terminating", "0"), ("2/2", "Running", "1 (5s ago)"), ("1/2", "Running", "0")]


def body(name, injected=True):
    sidecar = {"name": "hyperpod-graceful", "env": [{"name": TRAINER, "value": "trainer"}]}
    return {
        "metadata": {"name": name, "namespace": "team", "uid": name, "labels": {"HPJob": "llama"}},
        "spec": {"containers": [{"name": "trainer"}], "initContainers": [sidecar] if injected else []},
        "status": {"containerStatuses": [{"name": "trainer", "state": {"running": {}}}]},
    }


def read(cells, has_tables=True):
    """Gives the pods of a job that has these injected pods, and a stock one."""
    rows = [{"cells": [f"p{number:04}", *each]} for number, each in enumerate(cells)]
    columns = [{"name": name} for name in ("Name", "Ready", "Status", "Restarts")]
    stock = [body("stock", injected=False)]

    def get(path, labelSelector=None, accept=None, **_):
        if labelSelector is None:
            return body(path.rpartition("/")[2])
        if accept and has_tables:
            return {"columnDefinitions": columns, "rows": rows}
        return {"items": stock if "!" in labelSelector else [*(body(x["cells"][0]) for x in rows), *stock]}

    return read_pods(get, JOB, len(cells))


def test_only_the_pods_that_may_have_news_are_read_whole():
    pods = read([*ODD, *[QUIET] * 997])
    assert [pod.name for pod in pods if pod.uid] == ["p0000", "p0001", "p0002", "stock"]
    assert (len(pods), sum(pod.injected and pod.running for pod in pods)) == (1001, 1000)


@pytest.mark.parametrize(("odd", "has_tables"), [(MOST_SINGLE_READS + 1, True), (0, False)])
def test_all_are_read_whole_if_many_have_news_or_the_server_makes_no_table(odd, has_tables):
    pods = read([*ODD[:1] * odd, *[QUIET] * (100 - odd)], has_tables)
    assert len([pod for pod in pods if pod.uid]) == 101
