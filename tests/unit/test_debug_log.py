"""No error of the operator or the commands goes unseen under HYPERPOD_GRACEFUL_LOG=debug."""

import ast
import os
import re
import subprocess
import sys

from tests.support.fake_api import FakeApi
from tools.toolchain import ROOT

EVICTION = """
import time
from tests.support.operator_harness import after, http_answer
after(lambda harness: harness.change("a", terminating_since=time.time()), b=[http_answer([])])
"""


def errors_of(*words, log):
    environ = {**os.environ, "HYPERPOD_GRACEFUL_LOG": log}
    return subprocess.run(
        [sys.executable, *words], cwd=ROOT, env=environ, text=True, capture_output=True
    ).stderr


def is_silent(handler):
    """A handler must raise, use the error, or log it."""
    nodes = [node for statement in handler.body for node in ast.walk(statement)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return not (
        names & {handler.name, "ignored", "log"} or any(isinstance(node, ast.Raise) for node in nodes)
    )


def test_the_source_swallows_no_error_silently():
    silent = []
    for path in [*(ROOT / "operator").rglob("*.py"), *(ROOT / "sidecar").rglob("*.py")]:
        text = path.read_text()
        handlers = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ExceptHandler)]
        # The patch polls /proc, files and sockets, where an exception is the usual answer.
        silent += [
            f"{path.name}:{each.lineno}"
            for each in handlers
            if is_silent(each) and "operator" in path.relative_to(ROOT).parts
        ]
        silent += [path.name for _ in re.findall(r"contextlib(?:\.| import .*)suppress", text)]
    assert silent == []


def test_a_command_shows_its_requests_and_the_errors_that_it_survived(tmp_path):
    with FakeApi(tmp_path / "kubeconfig") as api:
        api.refusals["jobreports"] = 403
        words = ("-m", "hyperpod_graceful", "--kubeconfig", api.kubeconfig, "status")
        shown, quiet = (errors_of(*words, log=log) for log in ("debug", ""))
        api.shutdown()
    assert re.search(r"GET \S+/jobreports.*: 403", shown) and "ApiError: refused" in shown
    assert "debug" not in quiet and "Traceback" not in quiet


def test_the_operator_shows_its_decisions_and_a_failed_call_but_no_token():
    shown = errors_of("-c", EVICTION, log="debug")
    assert "the termination of pod a" in shown and "expected an object for Delivery" in shown
    assert "token" not in shown
    assert errors_of("-c", EVICTION, log="") == ""
