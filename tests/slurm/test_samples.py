"""AWS's own batch scripts. SLURM_SAMPLES names a checkout of awsome-distributed-ai."""

import json
import os
import re
from pathlib import Path

import pytest

from hyperpod_graceful_patch.platforms.slurm import options, srun_line
from tools import debian

SAMPLES = os.environ.get("SLURM_SAMPLES")
pytestmark = [pytest.mark.long, pytest.mark.skipif(not SAMPLES, reason="SLURM_SAMPLES is not set")]

# Bash expands the script's own words. Every program is a no-op, and no file can be changed.
RECORDER = r"""
"$BUSYBOX" mount -o remount,bind,ro / || exit
record() { printf '%s\0' "$#" "$@" >&8; }
srun() { record "$@"; }
/opt/slurm/bin/srun() { record "$@"; }
/usr/bin/time() { while [[ $1 == -* ]]; do shift; done; "$@"; }
command_not_found_handle() { echo node1; }
set() { :; }; exit() { :; }; source() { :; }
PATH=/nowhere; exec 8>&1 >/dev/null
. "$0"
"""
PLUGINS = re.compile(r"--(no-)?container-|--auto-resume")


def scripts():
    return sorted(path for suffix in ("sbatch", "slurm") for path in Path(SAMPLES).rglob(f"*.{suffix}"))


def srun_lines(site, script):
    job = {"SLURM_JOB_ID": "1", "SLURM_NNODES": "2", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS": "2"}
    environ = {**job, "BUSYBOX": str(debian.programs() / "busybox"), "PATH": os.defpath}
    words = ("timeout", "-s9", "5", "unshare", "--mount", "bash", "-c", RECORDER, script)
    fields = site.run(*words, env=environ, input="").stdout.split("\0")[:-1]
    while fields:
        count = int(fields.pop(0))
        line, fields = fields[:count], fields[count:]
        yield line


def as_slurm_reads(site, words):
    """The options that the real srun has found, or its error. It does not know the plugins' options."""
    kept, words = [], list(words)
    while words and words[0] != "/bin/sh" and any(map(PLUGINS.match, words)):
        word = words.pop(0)
        if not PLUGINS.match(word):
            kept.append(word)
        elif word in (f"--container-{each}" for each in ("image", "mounts", "workdir", "name", "env")):
            words.pop(0)
    said = site.run("srun", "-v", "--test-only", *kept, *words).stderr
    return re.findall(r"(?m)^srun: (?!job-name|Job \d)([\w-]+ +: .*|error: .*|.*option.*)$", said)


def test_check_has_no_finding(any_site):
    report = json.loads(any_site.ours("check", "-o", "json", *scripts()).stdout)
    assert report["jobs"] >= 10 and report["findings"] == []


def test_each_srun_line_keeps_its_options_its_mounts_and_its_command(any_site):
    files = lines = 0
    for script in scripts():
        found = {tuple(each) for each in srun_lines(any_site, script)}
        files += bool(found)
        for words in map(list, found):
            if words == ["--help"]:
                continue
            wrapped = srun_line.wrap(words, {"SLURM_JOB_ID": "1"}, str(any_site.cluster.bin / "srun"))
            at = wrapped.words.index("/bin/sh")
            command = wrapped.words[at + 4 :]
            assert command and words[-len(command) :] == command and not command[0].startswith("-"), script
            assert as_slurm_reads(any_site, wrapped.words) == as_slurm_reads(any_site, words) != [], script
            assert wrapped.in_container == any(each.startswith("--container-image") for each in words), script
            theirs, ours = (
                options.last(options.read(each, options.SRUN)[0], "container-mounts")
                for each in (words, wrapped.words)
            )
            assert not theirs or ours.value.startswith(theirs.value), script
            lines += 1
    print(f"{lines} srun lines in {files} of {len(scripts())} scripts")
    assert files >= 10
