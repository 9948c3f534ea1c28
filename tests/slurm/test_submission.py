"""What reaches Slurm, the script and its tasks, compared with stock."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import hyperpod_graceful_patch
from hyperpod_graceful_patch.platforms.slurm import options
from tests.support.agent import CLI
from tests.support.slurm.site import batch_script, steps, training
from tools.slurm.packages import IS_OLD
from tools.waiting import until

IS_WRAPPED = "sh -c 'echo wrapped in step $HYPERPOD_GRACEFUL_SLURM_STEP'"
OURS = "[hyperpod-graceful]"

REFUSED = {
    "no such partition": (b"#!/bin/bash\n#SBATCH -p nowhere\ntrue\n", []),
    **({} if IS_OLD else {"too many nodes": (b"#!/bin/bash\ntrue\n", ["-N99", "-n99", "-c99"])}),
    "a device that no node has": (b"#!/bin/bash\ntrue\n", ["--gres=tpu:1"]),
    "an unknown option": (b"#!/bin/bash\ntrue\n", ["--no-such-option=1"]),
    "an unknown directive": (b"#!/bin/bash\n#SBATCH --no-such-option\ntrue\n", []),
    "a stray word": (b"#!/bin/bash\n#SBATCH -N 1 2\ntrue\n", []),
    "an open quote": (b"#!/bin/bash\n\n#SBATCH -J 'one\ntrue\n", []),
    "DOS line ends": (b"#!/bin/bash\r\ntrue\r\n", []),
    "a byte-order mark": (b"\xef\xbb\xbf#!/bin/bash\ntrue\n", []),
    "UTF-16": ("#!/bin/bash\ntrue\n".encode("utf-16"), []),
    "no interpreter": (b"true\n", []),
    "an empty file": (b"", []),
    "no file": (None, []),
    "a script and --wrap": (b"#!/bin/bash\ntrue\n", ["--wrap", "true"]),
}


def test_a_job_that_sbatch_refuses_gets_its_words_and_its_exit_code(any_site):
    for case, (text, words) in REFUSED.items():
        any_site.enter_new_folder()
        if text is not None:
            (any_site.folder / "job.sbatch").write_bytes(text)
        stock, ours = (any_site.run(*each, *words, "job.sbatch") for each in (["sbatch"], [CLI, "sbatch"]))
        assert stock.returncode, case
        assert (ours.returncode, ours.stdout, ours.stderr) == (
            stock.returncode,
            stock.stdout,
            stock.stderr,
        ), case
        assert not list(any_site.folder.glob(".*"))


def test_names_paths_and_arguments_arrive_as_they_were_typed(any_site):
    folder = any_site.folder / "my 'runs' 100%"
    folder.mkdir()
    script = folder / 'a "job" #1 \\ é.sbatch'
    body = b"""#!/bin/bash -e
# Latin-1 in a comment: caf\xe9
#SBATCH --comment='two words'  # it's a comment
printf '<%s>' "$SLURM_JOB_NAME" "$@"; echo
srun printf '<%s>' "$@"; echo
scontrol show job $SLURM_JOB_ID | grep -o 'Comment=.*'
dirname "$(scontrol show job $SLURM_JOB_ID | sed -n 's/^ *Command=//p')"
head -c 14 "$0"; echo; cat
false; echo the interpreter has lost its option"""
    script.write_bytes(body)
    arguments = ["a b", "", "it's", '"', "%j", "$HOME", "*", "--gang", "-N9", "new\nline"]
    for name in ([], ["-J", "x 'y' %j"]):
        logs = []
        for command in (["sbatch"], [CLI, "sbatch"]):
            output = f"{folder.name}/{len(logs)} {len(name)} %%.log".replace("100%", "100%%")
            done = any_site.run(*command, "--wait", *name, "--output", output, script, *arguments)
            assert done.returncode == 1 and re.fullmatch(r"Submitted batch job \d+\n", done.stdout), done
            log = (folder / f"{len(logs)} {len(name)} %.log").read_text()
            logs.append([line for line in log.splitlines() if not line.startswith(OURS)])
        assert logs[0] == logs[1] and "<a b><><it's>" in logs[0][0]
    assert len(list(folder.glob("hyperpod-graceful-*.jsonl"))) == 2


def test_wrap_standard_input_and_other_interpreters_work(any_site):
    python = f"#!{sys.executable}\nimport os\nos.system({f'srun {IS_WRAPPED}'!r})\n"
    for words, stdin, name in (
        (["--wrap", f"srun {IS_WRAPPED}"], "", "wrap"),
        ([], f"#!/bin/sh\nsrun {IS_WRAPPED}\n", "sbatch"),
        (["--"], python, "sbatch"),
    ):
        job = any_site.job(any_site.ours("sbatch", "--parsable", *words, input=stdin).stdout.strip())
        assert job.ends() == ("COMPLETED", 0)
        assert (job.state.name, job.log.splitlines()[0]) == (name, "wrapped in step 0")


@pytest.mark.parametrize("export", ["ALL", "NONE"])
def test_a_task_has_the_environment_and_limits_of_stock(any_site, export):
    show = (
        "import json, os, resource as r; print(json.dumps([{**os.environ}, r.getrlimit(7)]))"  # 7 is NOFILE.
    )
    lines = ["ulimit -Sn 999", "export PYTHONPATH=/mine:$PYTHONPATH", "f() { :; }; export -f f"]
    python = shutil.which("python", path=any_site.environ["PATH"])
    line = f"env a.b=c srun --export={export} {python} -c '{show}'"
    script = batch_script(*lines, line, directives="--nodes=1")
    seen = []
    for stock in (True, False):
        job = any_site.submit(script, stock=stock)
        assert job.ends() == ("COMPLETED", 0)
        environ, limits = json.loads(job.log.splitlines()[0])
        environ["PATH"] = re.sub(r"[^:]*/hyperpod-graceful-\w+:", "", environ.get("PATH", ""))
        varying = re.compile(r"HYPERPOD_GRACEFUL_|SLURM.*(ID|PORT|TIME|MODE|NODE)|SRUN_|SHLVL$|_$|PWD$")
        seen.append(({name: value for name, value in environ.items() if not varying.match(name)}, limits))
    assert seen[0] == seen[1]


def test_our_srun_is_found_however_the_script_calls_it(any_site):
    slurm = any_site.cluster.bin
    (any_site.folder / "here").write_text("#!/bin/sh\necho wrapped in step $HYPERPOD_GRACEFUL_SLURM_STEP\n")
    (any_site.folder / "here").chmod(0o755)
    (any_site.folder / "inner.sh").write_text(f"PATH={slurm}:/usr/bin:/bin\nsrun {IS_WRAPPED}\n")
    lines = [
        f"env srun -l -N 1 --ntasks 1 --unbuffered -- {IS_WRAPPED} | cut -c4-",
        "srun here",
        f"{slurm}/srun {IS_WRAPPED}",
        f"PATH={slurm}:$PATH; srun {IS_WRAPPED}",
        "bash inner.sh",
        "no-such-command",
    ]
    job = any_site.submit(batch_script(*lines, directives="--nodes=1"))
    assert job.ends() == ("FAILED", 127)
    assert job.log.splitlines()[:5] == [f"wrapped in step {step}" for step in range(5)]
    assert "line 9: no-such-command: command not found" in job.log


def test_a_step_that_we_cannot_wrap_runs_as_stock_and_one_line_says_so(any_site):
    (any_site.folder / "tasks.conf").write_text("0-1 python counter.py\n")
    any_site.hurry()
    job = any_site.submit(batch_script("srun --multi-prog tasks.conf"))
    assert job.ends() == ("COMPLETED", 0)
    assert (
        job.log.count("not protected: we cannot wrap the tasks of srun --multi-prog; running as stock") == 1
    )
    assert steps(job.log)[-1] == 2000


def test_a_step_that_gets_past_our_srun_runs_as_stock_and_one_line_says_so(any_site):
    any_site.hurry()
    job = any_site.submit(batch_script(f"env {any_site.cluster.bin}/srun python counter.py"))
    assert job.ends() == ("COMPLETED", 0)
    assert job.log.count("not protected: this step got past our srun") == 1
    assert steps(job.log)[-1] == 2000


def test_ctrl_c_saves_a_step_of_our_srun(any_site):
    words, log = [CLI, "srun", "--checkpoint=auto", "-N2", "python", "counter.py"], any_site.folder / "log"
    where = {"cwd": any_site.folder, "env": any_site.environ, "start_new_session": True}
    with open(log, "w") as file, subprocess.Popen(words, stdout=file, **where) as srun:
        until(lambda: len(steps(log.read_text())) > 1, "training")
        os.killpg(srun.pid, signal.SIGINT)
        assert srun.wait(60) == 143
    assert f"saved step {steps(log.read_text())[-1]} to" in log.read_text()


def test_a_job_that_a_job_submits_with_plain_sbatch_is_stock(any_site):
    inner = "sbatch --output=inner.log --nodes=1 --wrap 'srun python counter.py'"
    any_site.hurry()
    assert any_site.submit(batch_script(inner, directives="--nodes=1")).ends() == ("COMPLETED", 0)
    job = any_site.job("2")
    assert (job.ends(), steps((job.folder / "inner.log").read_text())[-1]) == (("COMPLETED", 0), 2000)


def copied_installation(site):
    """Returns the folder of a copy of the patch, from which the site's `hyperpod-graceful` now runs."""
    copy = site.root / "installed"
    shutil.copytree(Path(hyperpod_graceful_patch.__file__).parent, copy / "hyperpod_graceful_patch")
    site.environ["PYTHONPATH"] = str(copy)
    return copy


def test_a_node_that_lacks_our_files_runs_the_job_as_stock_and_one_line_says_so(any_site):
    copy = copied_installation(any_site)
    any_site.hurry()
    job = any_site.submit(training(), "--hold")
    shutil.rmtree(copy)
    any_site.slurm("scontrol", "release", job.id)
    assert job.ends() == ("COMPLETED", 0)
    assert [line for line in job.log.splitlines() if OURS in line] == [
        f"{OURS} not protected: this node cannot run {sys.executable}; running as stock"
    ]
    assert steps(job.log)[-1] == 2000 and "published" in job.log


def test_a_keeper_that_cannot_start_runs_the_job_as_stock(any_site):
    copy = copied_installation(any_site)
    with open(copy / "hyperpod_graceful_patch/platforms/slurm/step.py", "a") as file:
        file.write("del StepLink\n")
    job = any_site.submit(batch_script('srun echo "[$HYPERPOD_GRACEFUL_RUN_ID]"', "exit 7"))
    assert job.ends() == ("FAILED", 7)
    assert job.log.count("[]") == 2 and job.log.count("; running as stock") == 1


def test_our_srun_works_in_an_allocation_and_outside_one(any_site):
    any_site.hurry()
    step = [CLI, "srun", "--checkpoint=auto", "-N2", "python", "counter.py"]
    for words in (step, ["salloc", "-N2", *step]):
        done = any_site.run(*words)
        assert (done.returncode, len(steps(done.stdout))) == (0, 2000), done.stderr
        assert done.stdout.count("outcome=completed") == 2
    assert any_site.control.job("1").name == "python"
    failed = any_site.ours("srun", "sh", "-c", "cat; exit 9", input="typed")
    assert (failed.returncode, failed.stdout) == (9, "typed")


@pytest.mark.parametrize(("program", "syntax"), [("srun", options.SRUN), ("sbatch", options.SBATCH)])
@pytest.mark.skipif(IS_OLD, reason="it has no --autocomplete to list them")
def test_we_know_which_options_of_slurm_take_the_next_word(any_site, program, syntax):
    listed = any_site.run(program, "--autocomplete=--").stdout.split()
    words = {each.rstrip("=") for each in listed} | {
        f"-{each}" for each in "AabBcCdDeEFGHiIJkKlLmMnNoOpqQrsStTuvwWxXZ"
    }
    assert len(listed) > 80
    wrong = []
    for word in sorted(words - {"--help", "--usage", "--version", "--autocomplete"}):
        said = any_site.run(program, word, input="", env={**any_site.environ, "LANG": "C"}).stderr
        takes_next = options.read([word, "next"], syntax, str(any_site.cluster.bin / program))[1] == 2
        if takes_next != ("requires an argument" in said) and "invalid option" not in said:
            wrong.append(word)
    assert not wrong


@pytest.mark.parametrize("variables", ["", "RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=2"])
def test_run_in_each_task_of_slurms_own_srun_trains_as_stock_and_says_so(any_site, variables):
    """Nothing links those parents, so their ranks must not wait for each other's word."""
    any_site.hurry()
    line = f"srun bash -c '{variables} {CLI} run --checkpoint auto --run-id one -- python loop.py'"
    job = any_site.submit(batch_script(line), stock=True)
    assert job.ends(60) == ("COMPLETED", 0)
    assert steps(job.log) == list(range(1, 1501))
    assert job.log.count("not protected: srun starts ranks where we cannot reach them") == 2
