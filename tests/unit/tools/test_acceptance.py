"""The parts of `make acceptance` that need no cluster."""

import json
import subprocess
import sys

import pytest

from tools.acceptance.checks import order_of_suspension
from tools.acceptance.jobs import CheckFailed, Target, build, program
from tools.acceptance.report import Result, render
from tools.toolchain import ROOT


def test_the_report_hides_accounts_and_addresses_and_keeps_a_logs_text_as_text():
    logs = "123456789012.dkr.example.com at 10.1.22.3 and 2001:db8:abc:7::5\n```\n"
    logs += "on hyperpod-i-0123456789abcdef0"
    report = render({}, [Result("long-drain", "FAIL", "a | b\n<c> at 12:00:01", 3, logs)])
    assert "| long-drain | FAIL | 3 | a \\| b \\<c> at 12:00:01 |" in report
    assert report.endswith(
        "````\nACCOUNT.dkr.example.com at ADDRESS and ADDRESS\n```\non hyperpod-INSTANCE\n````"
    )


def test_the_order_of_a_suspension_is_read_from_what_the_stock_worker_saw():
    assert order_of_suspension('worker: got SIGTERM\n"POST /stop" 200') == "the deletion came first"
    assert order_of_suspension('"POST /stop" 200') == "/stop came before the deletion"
    assert order_of_suspension('"POST /stop" 200\nworker: got SIGUSR1').startswith("a graceful /stop")
    with pytest.raises(CheckFailed):
        order_of_suspension("worker: training")


def test_its_job_names_the_queue_and_passes_check():
    target = Target("hyperpod-ns-team", "image", claim="shared", queue="queue")
    job = build(
        target,
        "acceptance-abcdef",
        program("trainer.py", "/acceptance/a", 5),
        2,
        {"gang": "true", "checkpoint": "auto"},
    )
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "queue"
    check = [sys.executable, "-m", "hyperpod_graceful", "check", "-", "-o", "json"]
    assert json.loads(subprocess.check_output(check, input=json.dumps(job), text=True))["findings"] == []


def test_it_never_picks_a_namespace_by_itself():
    make = ["make", "--old-file=tools", "acceptance", "IMAGE=image"]
    environ = {"PATH": "/usr/bin:/bin", "KUBECONFIG": "/dev/null"}
    done = subprocess.run(make, cwd=ROOT, env=environ, text=True, capture_output=True)
    assert done.returncode == 2
    assert "set NAMESPACE" in done.stderr
