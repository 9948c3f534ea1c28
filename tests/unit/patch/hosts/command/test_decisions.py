import shlex

import pytest

from hyperpod_graceful_patch.core.attempt import Start
from hyperpod_graceful_patch.core.outcome import Outcome
from hyperpod_graceful_patch.hosts.command import decisions
from hyperpod_graceful_patch.hosts.command.decisions import Ending
from hyperpod_graceful_patch.launchers import programs

IDLE, COMPLETED = Outcome("idle", 0, "idle"), Outcome("completed", 0, "done")
FAILED, TIMED_OUT = Outcome("failed", 3, "rank 1 raised"), Outcome("timed-out", 124, "late")
INTERRUPTED = Outcome("interrupted", 143, "saved")


@pytest.mark.parametrize(
    ("ranks", "ending", "name", "code"),
    [
        (COMPLETED, Ending(0), "completed", 0),
        (COMPLETED, Ending(2), "failed", 2),
        (IDLE, Ending(0), "completed", 0),
        (IDLE, Ending(127), "failed", 127),
        (FAILED, Ending(0), "failed", 0),
        (FAILED, Ending(1, attempt_was_over=True), "failed", 1),
        (IDLE, Ending(None), "idle", 143),
        (COMPLETED, Ending(None), "interrupted", 143),
        (COMPLETED, Ending(None, missed_deadline=True), "timed-out", 124),
        (INTERRUPTED, Ending(None), "interrupted", 143),
        (TIMED_OUT, Ending(None), "timed-out", 124),
        (FAILED, Ending(None), "failed", 3),
        (FAILED, Ending(None, attempt_was_over=True), "interrupted", 143),
        (TIMED_OUT, Ending(None, attempt_was_over=True), "interrupted", 143),
    ],
)
def test_only_a_command_that_ran_to_its_end_exits_zero(ranks, ending, name, code):
    outcome = decisions.final_outcome(ranks, ending)
    assert (outcome.name, outcome.exit) == (name, code)


def test_the_ranks_failure_is_the_detail_whatever_the_command_returns():
    assert decisions.final_outcome(FAILED, Ending(1)).detail == "rank 1 raised"


LOST = "RendezvousConnectionError: It has failed; DistNetworkError: Failed to recv, got 0 bytes."
TIMEOUT = "DistStoreError: Timed out after 901 seconds waiting for clients."


@pytest.mark.parametrize(
    ("error", "is_rejoining", "follows_failure", "expected"),
    [
        (LOST, False, False, True),
        (LOST, True, True, False),
        (TIMEOUT, False, False, False),
        (TIMEOUT, True, False, True),
        ("RendezvousTimeoutError: ", True, False, True),
        ("RendezvousClosedError: ", True, False, False),
        ("DistNetworkError: The server socket has failed to listen. EADDRINUSE", True, False, False),
    ],
)
def test_when_torchrun_joins_the_rendezvous_again(error, is_rejoining, follows_failure, expected):
    assert decisions.joins_again(error, is_rejoining, follows_failure) == expected


def variables(text):
    return dict(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("given", "nodes", "node_rank"),
    [
        ("WORLD_SIZE=3 RANK=2", 3, 2),
        ("WORLD_SIZE=16 RANK=1 PET_NNODES=2 PET_NODE_RANK=1", 2, 1),
        ("WORLD_SIZE=16 NNODES=2 NODE_RANK=1 LOCAL_RANK=0", 2, 1),
        ("WORLD_SIZE=8 RANK=5 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", 2, 1),
        ("WORLD_SIZE=6 RANK=5 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_SIZE=2 CROSS_RANK=1", 2, 1),
        ("WORLD_SIZE=2 RANK=1 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_SIZE=1 CROSS_RANK=0", 1, 0),
        ("WORLD_SIZE=2 RANK=1 LOCAL_RANK=1", 1, 0),
        ("WORLD_SIZE=2 RANK=7", 1, 0),
        ("WORLD_SIZE=many RANK=-1", 1, 0),
    ],
)
def test_a_ranks_variables_give_its_nodes_place(given, nodes, node_rank):
    start = decisions.place(variables(f"MASTER_ADDR=first {given}"), None)
    assert (start.nodes, start.node_rank) == (nodes, node_rank)


def test_two_jobs_on_one_machine_get_different_link_ports_unless_one_is_given():
    jobs = [variables(f"MASTER_ADDR=a WORLD_SIZE=2 RANK=1 MASTER_PORT={port}") for port in (29500, 29501)]
    assert len({decisions.place(job, None).port for job in jobs} - {29500, 29501}) == 2
    assert decisions.place(jobs[0], 17071) == Start(0, 2, 1, "a", 17071)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("OMPI_COMM_WORLD_SIZE=16 OMPI_COMM_WORLD_LOCAL_SIZE=8", "MPI"),
        ("OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=8", None),
        ("RAY_RAYLET_PID=7", "Ray"),
        ("WORLD_SIZE=16", None),
    ],
)
def test_ranks_whose_peers_are_out_of_reach(given, expected):
    assert decisions.remote_launcher(variables(given)) == expected


@pytest.mark.parametrize(
    ("command", "mode"),
    [
        ("hyperpodrun train.py", None),
        ("bash -c 'torchrun prepare.py && python -m hyperpod_elastic_agent.run train.py'", None),
        ("/opt/conda/bin/torchrun train.py", "always"),
        ("python -m torch.distributed.run train.py", "always"),
        ("bash -c 'pip install x && accelerate launch train.py | tee log'", "always"),
        ("deepspeed train.py", "always"),
        ("swift sft --model m", "always"),
        ("bash -c 'pip install deepspeed accelerate && bash train.sh'", "auto"),
        ("python train.py --deepspeed ds.json", "auto"),
        ("bash run_torchrun.sh", "auto"),
    ],
)
def test_the_choice_of_host(command, mode):
    assert programs.parent_mode(shlex.split(command)) == mode


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/opt/amazon/openmpi/bin/mpirun -np 16 python train.py", "mpirun"),
        ("bash -c 'cd /app && A=1 ray job submit -- python train.py'", "ray"),
        ("deepspeed --hostfile=hosts train.py", "deepspeed"),
        ("deepspeed --num_gpus 8 -H hosts train.py", "deepspeed"),
        ("deepspeed --hostfile=hosts --no_ssh --node_rank=1 train.py", None),
        ("deepspeed --num_gpus=8 train.py", None),
        ("bash -c 'pip install ray && torchrun train.py --dataset x-ray --launcher mpirun '", None),
    ],
)
def test_commands_that_start_ranks_on_other_machines(command, expected):
    assert programs.remote_launcher(shlex.split(command)) == expected
