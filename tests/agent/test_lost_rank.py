"""`checkpoint-on-failure` in the ranks: what the survivors save, and what they refuse to."""

import signal

import pytest

from hyperpod_graceful_patch.protocol import rank_link
from tests.support.marks import long_except
from tests.support.ranks import FRAMEWORKS as VERSIONS
from tests.support.ranks import ON_FAILURE, SCRIPTS, attempts, lines

FRAMEWORKS = ("transformers", "lightning")


def why_stock_cannot(framework, kind):
    if VERSIONS == "frameworks-oldest" and kind in ("hsdp2", "fsdp2"):
        return "it has no FSDP 2"
    if (VERSIONS, framework, kind) == ("frameworks-oldest", "transformers", "hsdp1"):
        return "two undisturbed runs differ in the last bits"
    if VERSIONS != "frameworks" and (framework, kind) == ("transformers", "hsdp2"):
        return "version 4 cannot save with a parallelism_config"
    return None


class Job:
    def __init__(self, start, folder, *words, world=2):
        if why := why_stock_cannot(*words[:2]):
            pytest.skip(why)
        self._start, self._words, self._world, self.out = start, words, world, folder / "out"
        self.expected = start(*words, world=world, agent=False).ends(0).lines(("saw", "weights"))
        if self.out.exists():
            self.out.rename(folder / "undisturbed")

    def run(self, events=None, **more):
        return self._start(*self._words, world=self._world, events=events, env=ON_FAILURE, **more)

    def loses(self, rank, event, **events):
        run = self.run({f"{rank}:{event}": "die", **events})
        codes = run.exit_codes()
        assert codes.pop(rank) == -signal.SIGKILL and 0 not in codes, run.log
        return run

    def hears_late(self, event, *texts):
        """The others hear that rank 1 has died only once they have gone on to print those texts."""
        run = self.run({f"1:{event}": "die"}, tells_of_loss=False)
        run.wait(lambda: all(each in run.log for each in texts), " and ".join(texts))
        run.tell(rank_link.Lost(rank_link.Loss("pod", 0, (1,), "died"))).exit_codes()
        return run

    def saves(self, step, rank, event):
        run = self.loses(rank, event)
        assert run.rescue and run.rescue.checkpoint, (run.rescue, run.risks, run.log[-2000:])
        assert (run.rescue.checkpoint.step, run.rescue.checkpoint.reason) == (step, "failure")
        return run

    def ends_as_undisturbed(self, first_step):
        run = self.run().ends(0)
        assert (run.steps[0], run.incidents) == (first_step, []), run.said
        assert (seen := run.lines(("saw", "weights"))) == self.expected[-len(seen) :]
        return run


@pytest.fixture
def job(fine_tuning_server, folder):
    with attempts(fine_tuning_server, folder, SCRIPTS / "replicated.py") as start:
        yield lambda *words, **more: Job(start, folder, *words, **more)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [("batchnorm", {"accumulate": 2}), ("lora", {"workers": 2})],
    ids=["batchnorm-accumulation", "lora-workers"],
)
def test_either_rank_may_die_and_no_step_is_lost(job, framework, kind, options):
    if (framework, VERSIONS) == ("transformers", "frameworks-oldest"):
        options = {**options, "rows": 16}  # In 4.46 a step would span epochs.
    job = job(framework, kind, options)
    job.saves(2, 0, "begin 3")
    assert job.saves(5, 1, "begin 6").steps == [3, 4, 5]
    run = job.ends_as_undisturbed(6)
    assert [each.partition(";")[0] for each in run.verdicts] == [
        "unchecked: the survivors of a lost rank could not take the next step"
    ]
    assert len(list(job.out.rglob("hyperpod-graceful.json"))) == 1  # The first one has served.


@pytest.mark.parametrize(
    "case",
    long_except(
        [
            f"{f} {kind} {state}"
            for f in FRAMEWORKS
            for kind in ("hsdp1", "hsdp2")
            for state in ("full", "sharded")
        ],
        "transformers hsdp1 full",
        "lightning hsdp2 sharded",
    ),
)
def test_one_replica_of_each_shard_saves(job, case):
    framework, kind, state = case.split()
    job = job(framework, kind, {"state": state}, world=4)
    job.saves(3, 0, "begin 4")
    job.saves(5, 3, "updating 5")
    job.ends_as_undisturbed(6)


@pytest.mark.parametrize("framework", long_except(FRAMEWORKS, "transformers"))
def test_shards_that_are_at_different_steps_are_never_saved_together(job, framework):
    job = job(framework, "hsdp2", {"announces_proofs": True}, world=4)
    run = job.hears_late("proof between the copies 5", "rank 0 ended step 5", "rank 2 ended step 5")
    assert run.rescue == rank_link.Rescued(why="no survivor holds shard 1 as it was at the end of a step")
    job.ends_as_undisturbed(1)


@pytest.mark.parametrize(
    "case", long_except([f"{f} {k}" for f in FRAMEWORKS for k in ("hsdp1", "hsdp2")], "transformers hsdp1")
)
def test_gradients_that_an_accumulation_has_gathered_are_dropped(job, case):
    job = job(*case.split(), {"accumulate": 2, "steps": 3}, world=4)
    job.saves(1, 1, "forward 4")
    job.ends_as_undisturbed(2)


@pytest.mark.parametrize(
    ("kind", "options", "world"), [("batchnorm", {"workers": 2}, 2), ("hsdp2", {}, 4)], ids=["ddp", "hsdp"]
)
def test_a_resumable_loop_loses_no_step_either(job, kind, options, world):
    job = job("resumable", kind, options, world=world)
    job.saves(3, 0, "begin 4")
    job.saves(5, 1, "updating 5")
    job.saves(7, 0, "begin 8")  # That is the first batch of an epoch.
    job.saves(8, 0, "updating 8")
    job.ends_as_undisturbed(9)
    assert len(list(job.out.rglob("hyperpod-graceful.json"))) == 2


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_death_in_an_update_an_evaluation_or_a_periodic_save_costs_no_step(job, framework):
    job = job(framework, "batchnorm", {"evaluate": 3, "save": 5, "steps": 9})
    job.saves(2, 0, "updating 2")
    run = job.saves(3, 1, "evaluating 3")
    assert "before it had ended the step" in min(run.verdicts)
    job.saves(5, 0, "saving 5")
    run = job.ends_as_undisturbed(6)
    assert (5, "periodic") in run.saved  # The script's own save is made up for.


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_survivor_that_dies_in_its_save_leaves_the_last_checkpoint_standing(job, framework):
    job = job(framework, "ddp", {"save": 4}, world=3)
    run = job.loses(0, "begin 7", **{"1:saving 6": "die"})
    assert not run.rescue.checkpoint and run.exited(1) == -signal.SIGKILL
    assert any("half-written" in each for each in job.ends_as_undisturbed(5).said)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_garbage_from_an_aborted_reduction_is_never_applied(job, framework):
    job = job(framework, "ddp", {"garbage": True})
    run = job.hears_late("begin 4", "garbage\nno result\n")
    assert "AbortedCollective" in run.log and run.steps == [1, 2, 3]
    assert run.rescue.checkpoint.step == 3
    job.ends_as_undisturbed(4)


def test_garbage_from_a_collective_after_the_update_is_never_saved(job):
    job = job("transformers", "ddp", {"garbage": True, "reduces_after_update": True, "save": 2})
    run = job.hears_late("reducing 3", "no result\nrank 0 ended step 3")
    assert run.steps == [1, 2, 3] and run.rescue == rank_link.Rescued(
        why="they were in the middle of an update"
    )
    job.ends_as_undisturbed(3)


def test_buffers_that_ddp_does_not_broadcast_stay_each_ranks_own(job):
    job = job("transformers", "batchnorm", {"own_buffers": True})
    job.saves(3, 1, "begin 4")
    job.ends_as_undisturbed(4)


def test_a_growing_list_comes_from_the_notes_and_a_large_tensor_from_a_survivor(job):
    job = job("transformers", "ddp", {"queue": "alike"})
    job.saves(3, 0, "begin 4")
    job.saves(6, 1, "begin 7")
    job.ends_as_undisturbed(7)


@pytest.mark.parametrize("queue", ["own", "own, from step 5"])
def test_a_large_tensor_that_differs_between_the_ranks_is_not_guessed(job, queue):
    job = job("transformers", "ddp", {"queue": queue})
    assert "queue differs between the ranks" in job.loses(0, "begin 7").rescue.why
    job.ends_as_undisturbed(1)


def test_a_watchdog_that_aborts_the_process_waits_for_the_save(job):
    job = job("transformers", "ddp", {"garbage": True, "watchdog": True})
    assert job.hears_late("begin 4", "garbage\n").rescue.checkpoint.step == 3
    job.ends_as_undisturbed(4)


@pytest.mark.parametrize("framework", [*FRAMEWORKS, "resumable"])
def test_an_error_of_one_rank_is_survived_and_one_of_all_ranks_is_not_saved_over(job, framework):
    job = job(framework, "ddp")
    run = job.run({"begin 3": "out of memory"}).ends(1)
    assert run.rescue is None and not list(job.out.rglob("hyperpod-graceful.json"))
    assert job.run({"1:begin 3": "out of memory"}).ends(1).rescue.checkpoint.step == 2
    job.ends_as_undisturbed(3)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_framework_alone_resumes_from_the_survivors_checkpoint(fine_tuning_server, folder, framework):
    if framework == "transformers" and VERSIONS != "frameworks":
        pytest.skip("on several CPU ranks, version 4 cannot load its own checkpoints either")
    with attempts(fine_tuning_server, folder, SCRIPTS / "replicated.py") as start:
        path = Job(start, folder, framework, "batchnorm").saves(3, 0, "begin 4").rescue.checkpoint.path
        assert start(framework, "batchnorm", {"resume": path}, agent=False).ends(0).steps == [4, 5, 6, 7, 8]


def test_without_replicas_one_line_says_so_and_training_goes_on(job):
    job = job("lightning", "fsdp2")
    run = job.run().ends(0)
    assert lines(run.log, "weights") == job.expected
    assert run.risks == {
        "the survivors of a lost rank cannot save, since FSDP keeps each shard on one rank only; "
        "set checkpoint-every to bound the loss": True
    }
