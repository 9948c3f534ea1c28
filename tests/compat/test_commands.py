"""The commands keep their flags and their JSON, and read what each release stored."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.released import RELEASES, assert_keeps, each_release_with

FLAGS = [
    release.data("flags.json") for release in RELEASES.values() if (release.files / "flags.json").exists()
]


def cli(*words, code=0, cwd=None, **environ):
    command = [sys.executable, "-m", "hyperpod_graceful", *words]
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **environ}, text=True, capture_output=True)
    assert done.returncode == code, done.stderr
    return done.stdout


@pytest.mark.parametrize("command", sorted({command for each in FLAGS for command in each}))
def test_every_command_and_flag_is_still_offered(command):
    offered = re.findall(r"(?<![\w-])--?[a-zA-Z][a-z-]*", cli(*command.split(), "--help", COLUMNS="200"))
    assert {flag for each in FLAGS for flag in each.get(command, ())} <= set(offered)


@each_release_with("version.json")
def test_version_keeps_its_json(release):
    assert json.loads(cli("version", "-o", "json")).keys() >= release.data("version.json").keys()


def test_check_still_gives_every_finding_at_the_same_place(release):
    then = release.data("check.json")
    today = json.loads(cli("check", "mistakes.yaml", "-o", "json", code=1, cwd=release.files))
    assert {each["code"] for each in then["findings"]} == set(release.text("finding-codes.txt").split())
    assert today.keys() >= then.keys()
    assert today["jobs"] == then["jobs"]
    assert all(each.keys() >= then["findings"][0].keys() for each in today["findings"])
    for finding in then["findings"]:
        del finding["cause"], finding["fix"]  # the wording is not promised
    assert_keeps(today["findings"], then["findings"])


def test_a_manifest_that_the_release_injected_is_seen_through_and_not_injected_again(release):
    def codes(file):
        return [finding["code"] for finding in json.loads(cli("check", file, "-o", "json"))["findings"]]

    files = list(release.files.glob("inject/*.injected.yaml"))
    assert files
    for injected in files:
        assert cli("inject", injected) == injected.read_text()
        assert codes(injected) == codes(injected.with_name(injected.name.replace(".injected", "")))


class RecordedApi(BaseHTTPRequestHandler):
    """An API server that holds only the objects of `server.cluster`."""

    def do_GET(self):
        cluster, url = self.server.cluster, urlsplit(self.path)
        base = f"namespaces/{self.server.namespace}"
        pages = {f"/api/v1/{base}/pods/{pod}/log": log for pod, log in cluster["sidecarLogs"].items()}
        lists = {f"/api/v1/{base}/{kind}": cluster[kind] for kind in ("pods", "events")}
        lists[f"/apis/sagemaker.amazonaws.com/v1/{base}/hyperpodpytorchjobs"] = (
            [cluster["job"]] if cluster["job"] else []
        )
        if "jobreports" in cluster:
            lists[f"/apis/hyperpod-graceful.io/v1/{base}/jobreports"] = cluster["jobreports"]
        selector = parse_qs(url.query).get("labelSelector", [""])[0]
        labels = dict(re.findall(r"([^,=]+)=([^,]+)", selector)).items()
        for path, objects in lists.items():
            chosen = [each for each in objects if labels <= each["metadata"].get("labels", {}).items()]
            pages[path] = json.dumps({"items": chosen})
            pages |= {f"{path}/{each['metadata']['name']}": json.dumps(each) for each in objects}
        body = pages.get(url.path, '{"message": "not found"}').encode()
        self.send_response(200 if url.path in pages else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_PATCH(self):
        """Gives a request to save the answer that the release's operator gave to another."""
        changes = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = changes["metadata"]["annotations"]["hyperpod-graceful/checkpoint-request"]
        self.server.cluster["jobreports"][0]["status"]["saves"][0]["id"] = request
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def ask(tmp_path):
    """Gives the JSON of a command that reads a recorded cluster."""

    def run(cluster, *words, code=0):
        with ThreadingHTTPServer(("127.0.0.1", 0), RecordedApi) as server:
            server.cluster = cluster
            server.namespace = (cluster["job"] or cluster["jobreports"][0])["metadata"]["namespace"]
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
            options = ("-n", server.namespace, "-o", "json")
            try:
                return json.loads(cli(*words, *options, code=code, KUBECONFIG=str(path)))
            finally:
                server.shutdown()

    return run


def test_status_reads_the_releases_events_pods_and_sidecar_logs_and_keeps_its_json(release, ask):
    then, today = release.data("status.json"), ask(release.data("cluster.json"), "status", "job")
    assert {row["outcome"] or row["state"] for row in then["pods"]} == {"interrupted", "running"}
    assert len(today["pods"]) == len(then["pods"])
    assert_keeps(today, then)


def test_status_reads_the_releases_outcome_record(release, ask):
    pod, record = release.data("pod-ended.json"), release.data("outcome-record.json")
    cluster = {**release.data("cluster.json"), "pods": [pod], "events": []}
    cluster.pop("jobreports", None)
    (row,) = ask(cluster, "status", "job")["pods"]
    assert_keeps(row, {key: record[key] for key in ("outcome", "exit", "seconds", "cause", "rank", "detail")})


@each_release_with("checkpoint.json")
def test_checkpoint_reads_the_releases_answer_and_keeps_its_json(release, ask):
    today = ask(release.data("cluster.json"), "checkpoint", "job", "--timeout=30s")
    assert_keeps(today, release.data("checkpoint.json"))


@each_release_with("job-reports.json")
def test_the_releases_reports_alone_tell_all_that_they_told_of_jobs_that_are_gone(release, ask):
    cluster = {"job": None, "pods": [], "events": [], "sidecarLogs": {}}
    cluster["jobreports"] = release.data("job-reports.json")
    for command, then in release.data("status-of-reports.json").items():
        assert_keeps(ask(cluster, *command.split(), code=1 if command == "wait broken" else 0), then)
