"""The commands keep their flags and their JSON, and read what the release stored."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.support import released
from tests.support.released import FILES, assert_keeps


def cli(*words, code=0, **environ):
    command = [sys.executable, "-m", "hyperpod_graceful", *words]
    done = subprocess.run(command, cwd=FILES, env={**os.environ, **environ}, text=True, capture_output=True)
    assert done.returncode == code, done.stderr
    return done.stdout


@pytest.mark.parametrize(("command", "flags"), released.data("flags.json").items())
def test_every_command_and_flag_is_still_offered(command, flags):
    offered = re.findall(r"(?<![\w-])--?[a-z][a-z-]*", cli(*command.split(), "--help", COLUMNS="200"))
    assert set(flags) <= set(offered)


def test_check_still_gives_every_finding_at_the_same_place():
    then = released.data("check.json")
    today = json.loads(cli("check", "mistakes.yaml", "-o", "json", code=1))
    assert {each["code"] for each in then["findings"]} == set(released.text("finding-codes.txt").split())
    assert today.keys() >= then.keys()
    assert today["jobs"] == then["jobs"]
    assert all(each.keys() >= then["findings"][0].keys() for each in today["findings"])
    for finding in then["findings"]:
        del finding["cause"], finding["fix"]  # the wording is not promised
    assert_keeps(today["findings"], then["findings"])


@pytest.mark.parametrize("name", ["hooks", "quickstart"])
def test_a_manifest_that_the_release_injected_is_seen_through_and_not_injected_again(name):
    injected = f"inject/{name}.injected.yaml"
    assert cli("inject", injected) == released.text(injected)

    def codes(file):
        return [finding["code"] for finding in json.loads(cli("check", file, "-o", "json"))["findings"]]

    assert codes(injected) == codes(f"inject/{name}.yaml")


class RecordedApi(BaseHTTPRequestHandler):
    """An API server that holds only the objects of `server.cluster`."""

    def do_GET(self):
        cluster, path = self.server.cluster, urlsplit(self.path).path
        job, base = cluster["job"], f"/api/v1/namespaces/{self.server.namespace}"
        jobs = f"/apis/{job['apiVersion']}/namespaces/{self.server.namespace}/hyperpodpytorchjobs"
        pages = {f"{base}/pods/{pod}/log": log for pod, log in cluster["sidecarLogs"].items()}
        pages |= {f"{base}/{kind}": json.dumps({"items": cluster[kind]}) for kind in ("pods", "events")}
        pages[f"{jobs}/job"] = json.dumps(job)
        body = pages.get(path, '{"message": "not found"}').encode()
        self.send_response(200 if path in pages else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def status(tmp_path):
    def run(cluster):
        with ThreadingHTTPServer(("127.0.0.1", 0), RecordedApi) as server:
            server.cluster, server.namespace = cluster, cluster["job"]["metadata"]["namespace"]
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            kubeconfig = {
                "current-context": "test",
                "clusters": [
                    {"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}
                ],
                "users": [{"name": "test", "user": {"token": "test"}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            }
            path = tmp_path / "kubeconfig"
            path.write_text(json.dumps(kubeconfig))
            try:
                return json.loads(
                    cli("status", "job", "-n", server.namespace, "-o", "json", KUBECONFIG=str(path))
                )
            finally:
                server.shutdown()

    return run


def test_status_reads_the_releases_events_pods_and_sidecar_logs_and_keeps_its_json(status):
    then, today = released.data("status.json"), status(released.data("cluster.json"))
    assert {row["outcome"] or row["state"] for row in then["pods"]} == {"interrupted", "running"}
    assert len(today["pods"]) == len(then["pods"])
    assert_keeps(today, then)


def test_status_reads_the_releases_outcome_record(status):
    pod, record = released.data("pod-ended.json"), released.data("outcome-record.json")
    (row,) = status({**released.data("cluster.json"), "pods": [pod], "events": []})["pods"]
    assert_keeps(row, {key: record[key] for key in ("outcome", "exit", "seconds", "cause", "rank", "detail")})
