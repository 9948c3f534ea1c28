"""An API server on loopback that holds the objects it is given, for the commands that only read."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class FakeApi(ThreadingHTTPServer):
    def __init__(self, kubeconfig):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {"hyperpodpytorchjobs": [], "jobreports": [], "pods": [], "events": []}
        self.refusals = {}  # a status for each kind
        self.requests = []
        self.before_each = lambda kind: None  # it may return a status to answer with
        self.on_patch = lambda changes: None
        self.kubeconfig = kubeconfig
        self.log_in("first")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def log_in(self, token):
        self.token = token
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "team"}}
            ],
        }
        self.kubeconfig.write_text(json.dumps(config))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api, url = self.server, urlsplit(self.path)
        parts = url.path.split("/")
        kind = next((part for part in parts if part in api.objects), None)
        if not kind:
            return self._answer(404, {"message": "no such CRD"})
        api.requests.append(url.path)
        if status := api.before_each(kind) or api.refusals.get(kind):
            return self._answer(status, {"message": "refused"})
        if self.headers["Authorization"] != f"Bearer {api.token}":
            return self._answer(401, {"message": "Unauthorized"})
        found = [each for each in api.objects[kind] if _matches(each, parts, parse_qs(url.query))]
        if parts[-1] == kind:
            return self._answer(200, {"items": found})
        if parts[-1] == "log":
            return self._answer(200, "10:00:00 running   attempt 1 as node rank 7\n")
        named = [each for each in found if each["metadata"]["name"] == parts[-1]]
        return self._answer(200, named[0]) if named else self._answer(404, {"message": "not found"})

    def do_PATCH(self):
        changes = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if status := self.server.on_patch(changes):
            return self._answer(status, {"message": "refused"})
        return self._answer(200, self.server.objects[self.path.split("/")[-2]][0])

    def _answer(self, status, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _matches(body, parts, query):
    metadata = body["metadata"]
    if "namespaces" in parts and metadata["namespace"] not in parts:
        return False
    # Of a label selector, only the first term counts, which names the job.
    labels = dict(each.split(",")[0].split("=") for each in query.get("labelSelector", ()))
    fields = dict(term.split("=") for each in query.get("fieldSelector", ()) for term in each.split(","))
    subject = {"kind": "HyperPodPyTorchJob", **body.get("involvedObject", {})}
    return labels.items() <= metadata.get("labels", {}).items() and all(
        fields.get(f"involvedObject.{key}") in (None, subject.get(key)) for key in ("kind", "name")
    )
