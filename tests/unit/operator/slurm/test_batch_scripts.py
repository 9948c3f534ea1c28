"""`check` on batch scripts, and where our options end."""

import json

import pytest

from hyperpod_graceful.cli.main import main
from hyperpod_graceful.cli.parser import parse
from hyperpod_graceful.slurm import lint

TOP = "#!/bin/bash\n#SBATCH --nodes=2 --job-name='my job'  # it's mine\n"
TRAIN = "srun torchrun train.py"


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # No cluster is at hand.

    def findings(content):
        (path := tmp_path / "job.sh").write_bytes(content.encode() if isinstance(content, str) else content)
        code = main(["check", str(path), "-o", "json"])
        found = json.loads(capsys.readouterr().out)["findings"]
        assert code == any(each["level"] == "error" for each in found)
        return [(each["code"], each["line"]) for each in found]

    return findings


@pytest.mark.parametrize(
    ("body", "code", "line"),
    [
        ("#SBATCH --signal=B:USR1@90", "slurm-signal", 3),
        ("true\nsrun --signal USR1@90 python a.py", "slurm-signal", 4),
        ("#SBATCH -N1 --no-requeue", "slurm-no-requeue", 3),
        ('#SBATCH -J "open', "slurm-refused", 3),
        ("trap 'scontrol requeue $SLURM_JOB_ID' USR1", "slurm-own-requeue", 3),
        ("again() {\n  scontrol requeue $SLURM_JOB_ID\n}", "slurm-own-requeue", 4),
        (f"trap 'echo bye' SIGTERM\n{TRAIN} &\nwait", "slurm-trap", 3),
        ("time mpirun -n 16 python train.py", "slurm-out-of-reach", 3),
        ("srun --multi-prog tasks.conf", "slurm-out-of-reach", 3),
        (f"OUT=/fsx/out\nrm -rf $OUT/*\n{TRAIN} --output_dir $OUT", "slurm-output-deleted", 4),
        (f"{TRAIN} \\\n  --output_dir=/opt/dlami/nvme/$USER", "slurm-output-local", 4),
    ],
)
def test_a_mistake_is_found_on_its_line(check, body, code, line):
    assert check(f"{TOP}{body}\n") == [(code, line)]


@pytest.mark.parametrize(
    "body",
    [
        TRAIN,
        f"##SBATCH --signal=USR1\n{TRAIN}\n#SBATCH --no-requeue\n# scontrol requeue",
        f"{TRAIN} --signal USR1 --multi-prog",
        'srun "${ARGS[@]}" python a.py --signal=1',
        "mpirun -N 1 bash -c 'echo $(hostname)'",
        f"trap 'echo bye; exit 143' TERM\ntrap - TERM\n{TRAIN} &\nwait",
        f"bye() {{\n  exit 1\n}}\ntrap bye TERM\n{TRAIN} &\nwait",
        f"trap 'echo bye' TERM\n{TRAIN}",
        f'[ -z "$SLURM_RESTART_COUNT" ] && rm -rf out\n{TRAIN} --output_dir out',
        "echo 'not closed",
    ],
)
def test_a_sound_script_has_no_finding(check, body):
    assert check(TOP + body) == []


@pytest.mark.parametrize(
    "content",
    [(TOP + TRAIN).replace("\n", "\r\n"), f"\ufeff{TOP}", TOP.encode("utf-16"), f"\n{TOP}"],
    ids=["DOS", "byte-order mark", "UTF-16", "blank line"],
)
def test_a_file_that_sbatch_refuses_is_an_error(check, content):
    assert check(content) == [("slurm-refused", 1)]


def test_a_script_that_is_not_utf_8_is_read_as_sbatch_reads_it(check):
    assert check(f"{TOP}# café\n#SBATCH --no-requeue\n".encode("latin-1")) == [("slurm-no-requeue", 4)]


@pytest.mark.parametrize(
    ("kill_wait", "save", "found"), [(30, None, 0), (10, None, 1), (10, 2, 0), (30, 40, 1)]
)
def test_kill_wait_is_measured_against_the_jobs_last_saves(kill_wait, save, found):
    assert len(lint.check_script(TOP + TRAIN, True, lint.Site(kill_wait, save))) == found


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("", "-N2 job.sh --gang --run-id x"),
        ("--run-id x --gang --drain-timeout=1m", "--nodes 2 --gang"),
        ("--checkpoint off --", "--help"),
    ],
)
def test_slurms_arguments_begin_at_the_first_word_that_is_not_ours(ours, theirs):
    args = parse(["sbatch", *ours.split(), *theirs.split()])
    assert (args.command, args.gang) == (theirs.split(), "--gang" in ours)
