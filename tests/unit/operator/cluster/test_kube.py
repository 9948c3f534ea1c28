"""The API client, against a server on loopback and a real exec plugin."""

import json
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hyperpod_graceful.cluster.kube import ApiError, Kube

# Its first two tokens have expired already, and the third lasts.
PLUGIN = """
import json, pathlib, sys
calls = pathlib.Path(sys.argv[1])
number = len(calls.read_text()) + 1 if calls.exists() else 1
calls.write_text("x" * number)
year = 2000 if number < 3 else 2999
status = {"token": f"token-{number}", "expirationTimestamp": f"{year}-01-01T00:00:00Z"}
kind = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
print(json.dumps({**kind, "status": status}))
"""


class Echo(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = {"path": self.path, "body": json.loads(body or "null"), "message": "it is missing"}
        self.server.seen = {**seen, **{name.lower(): value for name, value in self.headers.items()}}
        self.server.paths.append(self.path)
        usual = (404 if "missing" in self.path else 200, self.server.seen, None)
        status, answer, retry_after = self.server.script.pop(0) if self.server.script else usual
        self.send_response(status)
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


def connect(folder, port, user):
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": "u", "user": user}],
    }
    (folder / "config").write_text(json.dumps(config))
    return Kube.from_kubeconfig(kubeconfig=str(folder / "config"))


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.script, server.paths = [], []  # the script has the status, body and Retry-After of answers
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_an_exec_plugin_is_run_again_when_its_token_has_expired(server, tmp_path):
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    user = {"exec": {**plugin, "args": ["-c", PLUGIN, str(tmp_path / "calls")]}}
    kube = connect(tmp_path, server.server_port, user)
    tokens = [kube.get("/version")["authorization"] for _ in range(4)]
    assert tokens[-2:] == ["Bearer token-3"] * 2


def test_requests_carry_plain_dicts_whole(server, tmp_path):
    kube = connect(tmp_path, server.server_port, {"token": "t"})
    assert kube.namespace == "team"
    assert (
        kube.get("/pods", labelSelector="a=b,c", limit=5)["path"] == "/pods?labelSelector=a%3Db%2Cc&limit=5"
    )
    seen = kube.patch("/job", {"future": None})
    assert (seen["body"], seen["content-type"]) == ({"future": None}, "application/merge-patch+json")
    kube.delete("/job", uid="u")
    assert server.seen["body"]["preconditions"] == {"uid": "u"}


def test_errors_have_the_servers_status_and_message(server, tmp_path):
    kube = connect(tmp_path, server.server_port, {"token": "t"})
    assert kube.find("/missing") is None
    with pytest.raises(ApiError, match="it is missing") as raised:
        kube.get("/missing")
    assert not raised.value.transient


def test_a_server_that_does_not_answer_is_a_transient_error(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(ApiError, match="no answer") as raised,
    ):
        connect(tmp_path, silent.getsockname()[1], {"token": "t"}).get("/version", 0.1)
    assert raised.value.transient


def test_retry_after_is_followed_within_the_timeout_and_left_to_the_caller_beyond_it(server, tmp_path):
    kube, started = connect(tmp_path, server.server_port, {"token": "t"}), time.monotonic()
    server.script = [(429, {}, "1")]
    assert kube.get("/pods", 30, accept="text/x")["accept"] == "text/x"
    assert time.monotonic() - started >= 1
    for status, header, seconds in ((429, "40", 40), (503, "9999", 60), (429, "soon", 0), (500, "1", 0)):
        server.script, server.paths = [(status, {}, header)], []
        with pytest.raises(ApiError) as raised:
            kube.get("/pods", 30)
        assert (raised.value.retry_after, server.paths) == (seconds, ["/pods"])


def test_a_list_starts_again_when_its_page_token_has_expired(server, tmp_path):
    def page(uids, token=None):
        return 200, {"items": [{"metadata": {"uid": u}} for u in uids], "metadata": {"continue": token}}, None

    kube = connect(tmp_path, server.server_port, {"token": "t"})
    server.script = [page("a", "1"), page("b", "2"), (410, {}, None), page("abc"), (410, {}, None)]
    assert [item["metadata"]["uid"] for item in kube.list("/x")] == ["a", "b", "c"]
    assert server.paths == ["/x?limit=250", "/x?limit=250&continue=1", "/x?limit=250&continue=2", "/x"]
    with pytest.raises(ApiError):
        list(kube.list("/x"))
