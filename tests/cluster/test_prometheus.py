"""A real Prometheus scrapes the operator, and answers the dashboard's queries."""

import json
import math
import os
import re
import subprocess
import urllib.parse
import urllib.request

import psutil
import pytest
import yaml

from hyperpod_graceful.model.gpus import GPU
from tests.support.jobs import agent, bare_pod, job, template
from tests.support.prometheus import chart_object, dashboard, dashboard_queries, program
from tools.sandbox import cluster
from tools.waiting import until


@pytest.fixture
def ask(tmp_path):
    """Calls the API of a Prometheus that scrapes as the chart's ServiceMonitor would have it."""
    if "KIND_NODE" in os.environ:
        pytest.skip("kind's pods cannot be reached from this machine")
    (endpoint,) = chart_object("servicemonitor")["spec"]["endpoints"]
    targets = [f"{pod['status']['podIP']}:9090" for pod in cluster.operator_pods()]
    scrape = {
        "job_name": "operator",
        "scrape_interval": "2s",
        "honor_labels": endpoint.get("honorLabels", False),
        "static_configs": [{"targets": targets, "labels": {"namespace": cluster.SYSTEM}}],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))
    options = [
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]
    log = tmp_path / "prometheus.log"
    with log.open("w") as file:
        server = subprocess.Popen([program("prometheus"), *options], cwd=tmp_path, stderr=file)
    try:
        until(lambda: "ready to receive" in log.read_text(), log.read_text, period=0.2)
        port = next(
            c.laddr.port for c in psutil.Process(server.pid).net_connections() if c.status == "LISTEN"
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def call(path, **query):
            url = f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(query)}"
            with opener.open(url, timeout=30) as response:
                return json.load(response)["data"]

        yield call
    finally:
        server.kill()
        server.wait()


@pytest.mark.long
def test_every_query_of_the_dashboard_has_data_and_shows_an_unprotected_job_and_its_preemption(
    namespace, ask
):
    queries = dashboard_queries(namespace.name)

    def values(query):
        found = (float(each["value"][1]) for each in ask("query", query=query)["result"])
        return [value for value in found if not math.isnan(value)]

    def shows(title, letter="A"):
        namespace.wait(lambda: sum(values(queries[title, letter])) > 0, f"{title} to show", period=1)

    shows("Replicas scraped")
    script = "import signal; print(': training', flush=True); signal.pause()"
    unprotected = agent("--no-python", "python", "-c", script)
    namespace.submit(job(template(unprotected, resources={"limits": {GPU: "1"}}))).pod().prints(": training")
    shows("Running jobs that a preemption would set back")
    namespace.pod().evict()
    shows("Preemptions", "B")
    namespace.delete_job()
    shows("GPUs by phase")
    namespace.admit(bare_pod())
    namespace.wait(lambda: all(map(values, queries.values())), "data for every query", period=1)

    assert values(queries["Replicas scraped", "A"]) == [2]
    assert values(queries["Preemptions", "A"]) == values(queries["Training time kept", "A"]) == [0]
    (variable,) = [each for each in dashboard()["templating"]["list"] if each["name"] == "namespace"]
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    assert namespace.name in ask(f"label/{label}/values", **{"match[]": series})
