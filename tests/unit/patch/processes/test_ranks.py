"""Which processes below a worker get the signal, with our real module in each Python."""

import signal
import subprocess
import sys

import pytest

from hyperpod_graceful_patch.core.attempt import Start
from hyperpod_graceful_patch.core.worker import Worker
from hyperpod_graceful_patch.links.endpoints import Endpoints
from hyperpod_graceful_patch.protocol.rank_link import Announce
from hyperpod_graceful_patch.rank.restart import pythonpath_for
from tests.support.agent import PROGRAMS, WORKER
from tests.support.fake_pod import Pod, soon

HANDLER = "import signal; signal.signal(signal.SIGTERM, print)"
# This stands in for torch's module, so that the test need not load torch.
C10D = """
import types
def _update_default_pg(group): pass
def join(): _update_default_pg(types.SimpleNamespace(rank=lambda: 5, size=lambda: 8))
"""
JOIN = "import torch.distributed.distributed_c10d as c10d; c10d.join()"
LEAVE = "c10d._update_default_pg(None)"


@pytest.fixture
def pod(tmp_path):
    pod = Pod(tmp_path)
    (pod.folder / "torch/distributed").mkdir(parents=True)
    (pod.folder / "torch/distributed/distributed_c10d.py").write_text(C10D)
    pod.heard = []
    pod.on_message = lambda _, message: message and pod.heard.append(message)
    yield pod
    pod.remove()


def start(pod, *words, ready=1, **variables):
    """Returns the worker's pid, and those that have said that they train."""
    supervisor, env = pod.supervisor, {"RANK": "0", "LOCAL_RANK": "0", **variables}
    supervisor.workers.serve(endpoints := Endpoints(None))
    env |= {"PYTHONPATH": pythonpath_for(env), **endpoints.variables(checkpoint=False)}
    with supervisor.lock:
        supervisor.begin_attempt(Start())
        options = {"env": env, "cwd": pod.folder, "stdout": subprocess.PIPE, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *words], **options)
        pod.processes.append(process)
        supervisor.add_workers({Worker(0, process.pid): process.poll})
    return process.pid, {int(process.stdout.readline().split()[-1]) for _ in range(ready)}


def ranks(pod):
    (tree,) = pod.supervisor.workers.trees(pod.attempt.workers, signal.SIGTERM, ())
    return {rank.pid for rank in tree.ranks}


def parent(first, then="child.wait()", env="None"):
    child = f"subprocess.Popen([sys.executable, {WORKER!r}, '--save=0'], env={env})"
    return "-c", f"import os, subprocess, sys, time; {first}; child = {child}; {then}"


@pytest.mark.parametrize("how", ["call", "system", "poll", "pipe", "forward", "fork", "spawn", "forkserver"])
def test_the_ranks_are_found_below_an_entry_script(pod, how):
    count = 2 if how in ("fork", "spawn", "forkserver") else 1
    _, training = start(pod, PROGRAMS / "entry.py", how, WORKER, "--save=0", ready=count)
    assert soon(lambda: ranks(pod) == training)


def test_a_process_in_a_process_group_is_the_rank_even_while_it_waits_for_a_child(pod):
    worker, _ = start(pod, *parent(JOIN))
    assert ranks(pod) == {worker}
    assert [(each.rank, each.world) for each in pod.heard if each.stage == "joined"] == [(5, 8)]


def test_a_process_that_has_left_its_group_is_no_longer_the_rank(pod):
    _, training = start(pod, *parent(f"{JOIN}; {LEAVE}"))
    assert ranks(pod) == training


def test_a_launcher_with_a_handler_is_known_by_the_rank_that_it_gives(pod):
    _, training = start(pod, *parent(HANDLER, "time.sleep(600)", "{**os.environ, 'WORLD_SIZE': '2'}"))
    assert ranks(pod) == training


def test_of_two_with_handlers_both_get_the_signal_if_neither_only_waits(pod):
    worker, training = start(pod, *parent(HANDLER, "time.sleep(600)"))
    assert ranks(pod) == {worker, *training}


def test_a_rank_announces_its_place_whatever_its_variables_hold(pod):
    start(pod, WORKER, RANK="3", WORLD_SIZE="four", TORCHELASTIC_ERROR_FILE='a"b\\é')
    assert pod.heard == [Announce("started", 3, local_rank=0, launch='a"b\\é')]


def test_a_rank_says_that_it_is_still_importing(pod):
    later = "import sys; sys.meta_path[1]._announced -= 11; import colorsys"
    start(pod, "-c", f"{later}; print(1, flush=True)")
    assert [each.stage for each in pod.heard] == ["started", "importing"]
