"""A hand-written loop under the real supervisor, with torchrun and with the agent."""

import json
import re
import socket

import pytest

from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.protocol import codec, pod_files, sidecar_link
from tests.support.gang import SAVING, end_after, gang
from tests.support.ranks import FRAMEWORKS, SCRIPTS, steps
from tests.support.rehearsing import rehearse
from tools.toolchain import ROOT

EXAMPLES = ROOT / "examples/preemption"
ENDLESS = ("out", "1000000")
LOOP = (SCRIPTS / "watched.py", EXAMPLES / "own_saves.py", *ENDLESS)
PACE, INTERVAL = 0.05, 1
TIMED = (*SAVING, f"--checkpoint-every={INTERVAL}s")
TORCHRUN = ("torchrun", "--nproc-per-node=2")


def saves(log):
    return [int(step) for step in re.findall(r"\] saved step (\d+) to ", log)]


def assert_is_reported(record, step):
    checkpoint = record["checkpoint"]
    assert (checkpoint["step"], checkpoint["reason"]) == (step, "drain")
    assert record["detail"].startswith(f"saved step {step} to {checkpoint['path']}")
    assert checkpoint["path"].endswith(f"out/step-{step}.pt")
    assert checkpoint in record["report"]["checkpoints"]


def test_under_torchrun_it_is_timed_and_a_killed_node_loses_only_the_interval(network):
    def start():
        return network.start("node", *TORCHRUN, *LOOP, run=TIMED, env={"PACE": str(PACE)})

    first = start().prints("] saved step", 2)
    first.kill()
    second = start().prints("] saved step")
    second.terminate().ends("interrupted", 143)

    resumed = second.record["report"]["resumedStep"]
    assert (resumed >= saves(first.log)[-1], steps(second.log)[0]) == (True, resumed + 1)
    assert 0 <= steps(first.log)[-1] - resumed <= INTERVAL / PACE
    assert_is_reported(second.record, steps(second.log)[-1])
    assert "timer" in {each["reason"] for each in second.record["report"]["checkpoints"]}


def test_under_torchrun_a_resumable_loop_is_timed_drained_and_checked(network):
    def start():
        job = (*TORCHRUN, SCRIPTS / "watched.py", EXAMPLES / "ddp.py", *ENDLESS)
        return network.start("node", *job, run=TIMED, env={"PACE": str(PACE)})

    first = start().prints("] saved step")
    first.terminate().ends("interrupted", 143)
    last = steps(first.log)[-1]
    assert [each["reason"] for each in first.record["report"]["checkpoints"]][-2:] == ["timer", "drain"]
    second = start().prints(f"resumed step {last}, checked").prints(f"step {last + 1}\n")
    assert steps(second.log)[0] == last + 1


@pytest.mark.long
def test_a_checkpoint_after_which_the_script_raises_is_passed_by_within_the_same_start(network):
    job = (*TORCHRUN, SCRIPTS / "with_resumable.py", json.dumps({"epochs": 10**6, "needs_local": True}))
    network.start("node", *job, run=SAVING).prints("step 3\n").terminate().ends("interrupted", 143)
    second = network.start("node", *job, run=SAVING).prints("step 1\n")
    assert "it failed its check: the resumed run raised NameError" in second.log


@pytest.mark.long
def test_under_the_agent_two_pods_are_timed_drained_and_resumed_together(folder):
    env = {"PACE": str(PACE), variables.RECORD: str(folder / "record")}
    with gang(folder, *LOOP, run=TIMED, env=env) as pods:
        for pod in pods:
            pod.wait(lambda pod=pod: len(saves(pod.log)) >= 2, "two timed saves", 240)
        pods[1].terminate().exit_code()
        record = json.loads((folder / "record").read_text())
        end_after(pods, 1)
        last = steps(pods[0].log)[-1]
        assert saves(pods[0].log) == saves(pods[1].log)
        assert_is_reported(record, last)
    with gang(folder, *LOOP, run=TIMED, env=env) as pods:
        assert pods[0].wait(lambda: steps(pods[0].log), "a step", 240)[0] == last + 1


@pytest.mark.long
def test_it_saves_on_request_and_goes_on(network):
    node = network.start("node", *TORCHRUN, *LOOP, run=SAVING, env={"PACE": str(PACE)}).prints("step 3\n")
    with socket.create_server(str(node.state / pod_files.SOCKET), family=socket.AF_UNIX) as sidecar:
        sidecar.settimeout(60)
        with sidecar.accept()[0] as connection:
            connection.sendall(codec.encode_line(sidecar_link.SaveNow("1", "a request")))
            node.prints("] saved step").prints(f"step {saves(node.log)[0] + 1}\n")
    node.terminate().ends("interrupted", 143)
    assert [each["reason"] for each in node.record["report"]["checkpoints"]] == ["request", "drain"]


@pytest.mark.long
def test_with_checkpoint_off_two_nodes_still_save_in_a_drain_and_resume(network):
    def start():
        launcher = ("torchrun", "--nnodes=2", "--master-addr=node0")
        options = {"run": ["--run-id=test"], "env": {"PACE": str(PACE)}}
        return [network.start(f"node{n}", *launcher, f"--node-rank={n}", *LOOP, **options) for n in (0, 1)]

    first, second = start()
    first.prints("step 3\n")
    second.terminate().ends("interrupted", 143)
    first.prints("] saved step").terminate().ends("interrupted", 143)
    last = steps(first.log)[-1]
    assert_is_reported(second.record, last)
    assert steps(start()[0].prints(f"step {last + 1}\n").log)[0] == last + 1


@pytest.mark.long
def test_rehearse_counts_the_steps_lost(folder):
    job = (*TORCHRUN, EXAMPLES / "ddp.py", *ENDLESS)
    done = rehearse(folder, "--checkpoint=auto", "--resume", "--after=1s", "--", *job, private=True)
    assert (done.returncode, "steps lost: 0 (stopped after" in done.stdout) == (0, True), done.stdout[-3000:]


@pytest.mark.long
@pytest.mark.parametrize("name", ["ddp", "fsdp", "with_accelerate", "own_saves"])
def test_rehearse_finds_each_example_bit_identical(folder, name):
    job = (*TORCHRUN, EXAMPLES / f"{name}.py", *ENDLESS)
    options = ("--compare", "--checkpoint=auto", "--checkpoint-every=1s")
    done = rehearse(folder, *options, "--", *job, environment=FRAMEWORKS, private=True)
    assert (done.returncode, "is bit-identical" in done.stdout) == (0, True), done.stdout[-3000:]


@pytest.mark.long
def test_rehearse_names_what_a_loop_forgets_to_load(folder):
    script = (
        (EXAMPLES / "own_saves.py").read_text().replace('optimizer.load_state_dict(state["optimizer"])', "")
    )
    (folder / "train.py").write_text(script)
    (folder / "checkpoints.py").write_text((EXAMPLES / "checkpoints.py").read_text())
    done = rehearse(folder, "--compare", "-o", "json", "--", *TORCHRUN, "train.py", *ENDLESS, private=True)
    differences = json.loads(done.stdout)["comparison"]["differences"]
    assert (done.returncode, {each["part"]: each["step"] for each in differences}["optimizer"]) == (1, 6)


def test_rehearse_does_not_pass_a_loop_in_which_it_finds_nothing_to_compare(folder):
    done = rehearse(folder, "--compare", "--", "python", SCRIPTS / "timed_loop.py", "train")
    assert (done.returncode, "CANNOT COMPARE" in done.stdout) == (1, True), done.stdout
    assert "finds the weights by a torch optimizer, and there is none" in done.stdout
