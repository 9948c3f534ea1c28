"""The decisions of a Slurm job that need no cluster."""

import pytest

from hyperpod_graceful_patch.platforms.slurm import ending, environment, journal, srun_line
from hyperpod_graceful_patch.platforms.slurm.control import Job, job_id, parse_job
from hyperpod_graceful_patch.platforms.slurm.ending import LOST_NODE, PREEMPTION, TIME_LIMIT
from hyperpod_graceful_patch.platforms.slurm.history import History
from hyperpod_graceful_patch.platforms.slurm.margin import margin
from hyperpod_graceful_patch.platforms.slurm.task import trains_with_others
from hyperpod_graceful_patch.protocol.journal import End, Resumed, Run, Saved, Start
from hyperpod_graceful_patch.protocol.records import Checkpoint

SHOWN = """\
JobId=7 ArrayJobId=7 ArrayTaskId=2 JobName=my JobState=FAILED Restarts=9 job
   Priority=1 Nice=0 Account=(null) QOS=(null)
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=3 Reboot=0 ExitCode=0:0
   SubmitTime=100 EligibleTime=100
   StartTime=200 EndTime=260 Deadline=N/A
   PreemptEligibleTime=200 PreemptTime={}
   WorkDir=/home/my runs
   Comment=EndTime=1 Requeue=0
   StdOut=/home/my runs/a b.out
"""


@pytest.mark.parametrize(("preempted_at", "is_preempted"), [("None", False), (150, False), (210, True)])
def test_a_users_text_in_scontrols_answer_is_not_taken_for_a_field(preempted_at, is_preempted):
    name, log = "my JobState=FAILED Restarts=9 job", "/home/my runs/a b.out"
    expected = Job(name, "RUNNING", "None", 2, True, 3, 100, 200, 260, is_preempted, log, "/home/my runs")
    assert parse_job(SHOWN.format(preempted_at)) == expected
    assert parse_job("slurm_load_jobs error: Invalid job id specified\n") is None


def test_an_element_of_an_array_is_never_named_by_the_arrays_id():
    assert job_id({"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}) == "7_0"


@pytest.mark.parametrize(
    ("code", "stop", "job", "idle", "expected"),
    [
        (0, None, Job(), 0, ("completed", 0, False)),
        (0, TIME_LIMIT, Job(), 0, ("completed", 0, False)),
        (7, None, Job(), 0, ("failed", 7, False)),
        (143, None, Job(), 0, ("failed", 143, False)),
        (143, "SIGTERM", Job(), 0, ("interrupted", 143, False)),
        (143, TIME_LIMIT, Job(), 2, ("requeued", 143, True)),
        (143, TIME_LIMIT, None, 0, ("requeued", 143, True)),
        (143, TIME_LIMIT, Job(), 3, ("stalled", 143, False)),
        (1, LOST_NODE, Job(), 2, ("requeued", 143, True)),
        (1, LOST_NODE, Job(), 3, ("stalled", 143, False)),
        (1, LOST_NODE, Job(state="COMPLETING"), 0, ("cancelled", 143, False)),
        (143, TIME_LIMIT, Job(may_requeue=False), 0, ("interrupted", 143, False)),
        (143, TIME_LIMIT, Job(batch_flag=0), 0, ("interrupted", 143, False)),
        (143, TIME_LIMIT, Job(state="COMPLETING"), 0, ("cancelled", 143, False)),
        (143, "SIGTERM", Job(state="COMPLETING", reason="TimeLimit"), 0, ("requeued", 143, True)),
        (143, "SIGTERM", Job(state="COMPLETING", reason="NodeDown"), 0, ("interrupted", 143, False)),
        (1, None, Job(state="COMPLETING", restarts=1), 3, ("requeued", 143, False)),
        (143, PREEMPTION, Job(is_preempted=True, batch_flag=3), 3, ("requeued", 143, False)),
        (143, PREEMPTION, Job(is_preempted=True, batch_flag=4), 0, ("requeued", 143, True)),
        (
            143,
            PREEMPTION,
            Job(state="COMPLETING", is_preempted=True, batch_flag=4),
            0,
            ("interrupted", 143, False),
        ),
    ],
)
def test_the_ending_of_a_start(code, stop, job, idle, expected):
    end = ending.decide(code, stop, job, 0, idle, most_requeues=5)
    assert (end.outcome, end.exit, end.needs_requeue) == expected


def saved(step, seconds=1.0, work=0.0, loop="a"):
    return Checkpoint(step, f"step-{step}", seconds, seconds_of_work_saved=work, loop=loop)


def test_the_margin_is_a_save_a_step_and_ten_seconds_once_a_save_was_timed():
    assert margin([], limit=86400, drain_timeout=300) == 300
    assert margin([], limit=60, drain_timeout=300) == 15
    assert margin([saved(100, 40, 200), saved(200, 30, 300)], 86400, 300) == 40 + 3 + 10
    assert margin([saved(100, 900)], 86400, 300) == 910
    assert margin([saved(100, 900)], 600, 300) == 300


def starts(*each):
    """Each start is its entries. All but the last were requeued at their limit, and None has left no line."""
    entries = [Run("1", "", "run", "token")]
    for number, lines in enumerate(each):
        ended = [End(0, "requeued", 143, "", TIME_LIMIT)] * (number < len(each) - 1)
        entries += [] if lines is None else [Start(number, 0), *ended, *lines]
    return History.of(entries).idle_requeues(len(each) - 1)


def test_only_a_new_step_is_progress():
    preempted = [End(0, "requeued", 143, "", PREEMPTION)]
    assert starts([], [], [], []) == starts(None, None, None, None) == 3
    assert starts([Saved(saved(5))], [], [], [Saved(saved(5))]) == 3
    assert starts([Saved(saved(5))], [], [], [Saved(saved(6))]) == 0
    assert starts(preempted, preempted, preempted, []) == 0
    assert starts(*[[Saved(saved(5, loop=name))] for name in "abcd"]) == 3
    assert starts([Saved(saved(500))], [Resumed(0, 500), Saved(saved(5, loop="second"))]) == 0


VERSION_1 = b"""\
{"v": 1, "job": "7", "name": "another job", "runId": "r", "submission": "s", "type": "run"}
{"v": 1, "number": 0, "at": 1.0, "type": "start"}
{"v": 1, "job": "7", "name": "llama", "runId": "r", "submission": "t", "log": "/a.out", "type": "run"}
{"v": 1, "number": 0, "at": 5.0, "nodes": "node[1-2]", "new": true, "type": "start"}
{"v": 1, "type": "a kind from a later release"}
{"v": 1, "checkpoint": {"step": 9, "path": "/c", "seconds": 2.0, "kept": 8.0}, "type": "saved"}
{"v": 1, "at": 6.0, "outcome": "requ"""


def test_a_journal_outlasts_a_reused_id_and_a_line_that_a_dying_node_has_torn(tmp_path):
    (path := tmp_path / journal.file_name("7")).write_bytes(VERSION_1)
    writer = journal.Journal(str(path))
    writer.add(Start(1, 9.0))
    writer.flush()
    history = writer.history()
    assert history.run == Run("7", "llama", "r", "t", "/a.out")
    assert [(each.start.at, each.end) for each in history.starts] == [(5.0, None), (9.0, None)]
    assert history.saves_up_to(9) == [Checkpoint(9, "/c", 2.0, seconds_of_work_saved=8.0)]


@pytest.mark.parametrize(
    ("rank", "world", "local", "expected"),
    [
        (1, 4, None, True),  # a task for each GPU
        (1, 4, "4", True),  # the same, on one node
        (9, 32, "8", True),  # a task for each node, which starts eight ranks
        (0, 1, None, False),  # a sweep
        (0, 4, "4", False),  # a sweep of jobs with four ranks each
        (3, 8, "8", False),
    ],
)
def test_whether_task_1_of_4_trains_with_the_others(rank, world, local, expected):
    assert trains_with_others(1, 4, rank, world, local) is expected


@pytest.mark.parametrize(
    ("before", "kept"),
    [
        ("", ""),
        ("-lN2 -K -n 4 --", "-lN2 -K -n 4"),
        ("--mpi pmix --unbuf --exclusive --auto-resume=1", None),
        ("-J python --output python", None),
    ],
)
def test_the_command_of_an_srun_line_is_found(before, kept):
    words = srun_line.wrap([*before.split(), "python", "-N", "--pty"], {"SLURM_JOB_ID": "1"}).words
    assert words[:-7] == (before if kept is None else kept).split()
    assert words[-7] == "/bin/sh" and words[-3:] == ["python", "-N", "--pty"]


@pytest.mark.parametrize(
    ("words", "environ", "mounts"),
    [
        ("--container-image=a", {}, ""),
        ("--container-mounts /x:/x --container-name a --container-mounts=/y:/y", {}, "/y:/y,"),
        ("", {"PYXIS_CONTAINER_IMAGE": "a", "PYXIS_CONTAINER_MOUNTS": "/z"}, "/z,"),
    ],
)
def test_our_mount_joins_the_only_list_that_pyxis_reads(words, environ, mounts):
    wrapped = srun_line.wrap([*words.split(), "python"], environ).words
    ours = f"--container-mounts={mounts}{environment.PATCH}:{srun_line.IN_CONTAINER}:ro"
    assert [each for each in wrapped if "mounts" in each] == [ours]
    assert wrapped[-2] == f"{srun_line.IN_CONTAINER}/launch.sh"


@pytest.mark.parametrize("line", ["", "-N2", "--help", "--pty bash", "--multi-prog a", "-n1 a : -n2 b"])
def test_some_srun_lines_run_as_they_were_typed(line):
    with pytest.raises(srun_line.AsStock):
        srun_line.wrap(line.split(), {})
