"""`status`, `check` and `doctor` on a login node, which has no Kubernetes."""

import json
import sys

from tests.support.agent import CLI
from tests.support.slurm.site import training


def test_status_tells_a_jobs_story_from_any_folder_and_after_slurm_has_forgotten_it(any_site):
    site = any_site
    job = site.submit(training(), "--hold", "--job-name=my job")
    assert job.status["verdict"] == "pending"
    site.slurm("scontrol", "release", job.id)
    job.trains()
    assert job.status["verdict"] == "running"
    site.preempt()
    job.says("outcome=requeued")
    site.hurry()
    assert job.ends() == ("COMPLETED", 0)

    site.cluster.close()
    site.environ["PATH"] = "/usr/bin:/bin"
    site.enter_new_folder()
    status = job.status
    assert (status["verdict"], status["slurmState"], status["name"]) == ("completed", None, "my job")
    assert status["journal"] == f"{job.folder}/hyperpod-graceful-{job.id}.jsonl"
    saved = status["starts"][0]["checkpoints"][-1]["step"]
    text = site.ours("status", status["journal"]).stdout.splitlines()
    assert text[0] == f"job {job.id} (my job)  completed, 2 starts"
    assert f"saved step {saved} to" in text[-2] and text[-1].split()[4] == str(saved)
    assert site.ours("status").stdout.splitlines()[1].split()[:5] == [job.id, "my", "job", "completed", "2"]
    missing = site.ours("status", "--slurm", "99")
    assert missing.returncode == 1 and "we find no hyperpod-graceful-99.jsonl" in missing.stderr


def test_doctor_runs_a_job_and_leaves_nothing(any_site):
    done = any_site.ours("doctor", "--run", "-o", "json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["healthy"]) == (0, True), report
    assert {each["name"]: each["status"] for each in report["checks"]}.items() >= {
        "run": "ok",
        "KillWait": "ok",
    }.items()
    assert not list((any_site.root / ".local/state/hyperpod-graceful").iterdir())


def test_doctor_and_check_find_what_the_cluster_lacks(make_site):
    site = make_site(kill_wait=5, more="PartitionName=spot Nodes=ALL PreemptMode=CANCEL")
    text = site.ours("doctor").stdout
    assert "warn  KillWait: after scancel or a requeue, a job has 5s" in text
    assert "warn  preemption: in spot a preempted job saves, but Slurm cancels it" in text
    (site.folder / "job.sbatch").write_text(training())
    found = json.loads(site.ours("check", "job.sbatch", "-o", "json").stdout)["findings"]
    assert [each["code"] for each in found] == ["slurm-kill-wait"]
    refused = site.ours("doctor", "--run", env=site.environ | {"SBATCH_PARTITION": "nowhere"})
    assert refused.returncode == 1 and "FAIL  run: sbatch has refused" in refused.stdout


def test_the_commands_import_nothing_of_kubernetes(any_site):
    (any_site.folder / "job.sbatch").write_text(training())
    for words in (
        "sbatch --hold job.sbatch",
        "srun true",
        "status",
        "status 1",
        "check job.sbatch",
        "doctor",
    ):
        done = any_site.run(sys.executable, "-X", "importtime", CLI, *words.split())
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0 and "argparse" in imported, words
        assert not imported & {"kopf", "kubernetes", "aiohttp"}, words
