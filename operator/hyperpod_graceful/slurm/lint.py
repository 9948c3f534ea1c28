"""Finds what would defeat us in a batch script. A finding's path holds only its line."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from hyperpod_graceful.command_line import shell
from hyperpod_graceful.command_line.shell_words import ASSIGNMENT, Unreadable
from hyperpod_graceful.command_line.variables import UNKNOWN, Variables
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.values import quoted
from hyperpod_graceful.slurm import batch_file
from hyperpod_graceful_patch.launchers import programs
from hyperpod_graceful_patch.log import suppress
from hyperpod_graceful_patch.platforms.slurm import options, srun_line
from hyperpod_graceful_patch.platforms.slurm.options import Option

USUAL_KILL_WAIT = 30
_PREFIXES = {"exec", "time", "env", "nohup", "command"}
_OUTPUT_OPTION = re.compile(
    r"--(?:output[-_]dir|default[-_]root[-_]dir|checkpoint[-_]dir)(?:=(.*))?", re.DOTALL
)
_NODE_LOCAL = re.compile(r"(/tmp|/dev/shm|/opt/dlami/nvme)(/|$)")
_REQUEUES = re.compile(r"\bscontrol\s+requeue")
_TRAINS = re.compile(r"\.py\b|\bpython")  # Scripts also use mpirun to list their hosts.
_SHELLS = re.compile(r"#!.*\b(ba|da|k|z)?sh\b")


@dataclass(frozen=True)
class Site:
    """What the cluster at hand adds to the file."""

    kill_wait: int | None = None
    save_seconds: float | None = None  # The longest save of the last job that had this name.


def job_name(script: str, file: str) -> str:
    option = None
    with suppress(ValueError):
        option = options.last([each for _, each in batch_file.directives(script)], "job-name", "J", 1)
    return (option and option.value) or os.path.basename(file)


def check_script(script: str, is_plain_text: bool, site: Site) -> list[Finding]:
    """`is_plain_text` is False if the file had DOS line ends or a byte-order mark."""
    found = [*_refusals(script, is_plain_text), *_kill_wait(site)]
    try:
        for line, option in batch_file.directives(script):
            found += _option(option, line)
    except ValueError as error:
        cause = "sbatch refuses a directive with a quote that is not closed"
        found.append(Finding("slurm-refused", "error", (error.args[0],), cause, "close the quote"))
    if _SHELLS.match(script) or not script.startswith("#!"):
        found += _Body(script).findings()
    return sorted(dict.fromkeys(found), key=lambda each: each.path)


def simple_commands(script: str) -> list[list[str]]:
    """Each without its assignments and its `time` or `exec`, up to any syntax that we cannot read."""
    found = []
    with suppress(Unreadable):
        for command in shell.commands(script, Variables()):
            words = command.words
            while words and (ASSIGNMENT.match(words[0]) or os.path.basename(words[0]) in _PREFIXES):
                words = words[1:]
                while words and words[0].startswith("-"):
                    words = words[1:]
            found += [words] if words else []
    return found


def _refusals(script: str, is_plain_text: bool) -> Iterator[Finding]:
    if not is_plain_text:
        cause = "sbatch refuses a file with DOS line ends or a byte-order mark"
        yield Finding("slurm-refused", "error", (1,), cause, "save it as plain UTF-8, as dos2unix does")
    if not script.startswith("#!"):
        cause = "sbatch refuses a script that does not begin with #!"
        yield Finding("slurm-refused", "error", (1,), cause, "make #!/bin/bash its first line")


def _kill_wait(site: Site) -> Iterator[Finding]:
    needed = USUAL_KILL_WAIT if site.save_seconds is None else site.save_seconds + 5
    if site.kill_wait is not None and site.kill_wait < needed:
        took = (
            "" if site.save_seconds is None else f", and this job's saves took up to {site.save_seconds:.0f}s"
        )
        cause = f"this cluster's KillWait leaves only {site.kill_wait}s to save after scancel or a requeue"
        fix = f"ask for a KillWait of {needed:.0f}s or more; until then, timed saves bound the loss"
        yield Finding("slurm-kill-wait", "warning", (1,), cause + took, fix)


def _option(option: Option, line: int) -> Iterator[Finding]:
    if option.means("signal", shortest=3):
        cause = "--signal reaches the job before we have saved, and may end it or stop it early"
        yield Finding("slurm-signal", "warning", (line,), cause, "remove it, since we keep the clock")
    if option.means("no-requeue", shortest=4):
        cause = "with --no-requeue the job saves and ends at its time limit or a preemption"
        yield Finding(
            "slurm-no-requeue", "warning", (line,), cause, "remove it, or submit again with one --run-id"
        )


class _Body:
    def __init__(self, script: str) -> None:
        self._lines, self._commands = script.split("\n"), simple_commands(script)

    def findings(self) -> Iterator[Finding]:
        for words in self._commands:
            program = os.path.basename(words[0])
            if program == "srun":
                yield from self._srun(words[1:])
            elif program == "trap" and len(words) > 2:
                yield from self._trap(words[1], words[2:])
            elif programs.remote_launcher([program, *words[1:]]) == program and _TRAINS.search(
                " ".join(words)
            ):
                cause = f"{programs.out_of_reach(program)}, so nothing is saved"
                yield Finding(
                    "slurm-out-of-reach",
                    "warning",
                    (self._line(program),),
                    cause,
                    "start the ranks with srun",
                )
            if program in ("scontrol", "trap") and _REQUEUES.search(" ".join([program, *words[1:]])):
                cause = "the script requeues itself, which also brings back a job that was cancelled"
                yield Finding(
                    "slurm-own-requeue",
                    "warning",
                    (self._line("requeue"),),
                    cause,
                    "remove it, since we requeue",
                )
        yield from self._output_folders()

    def _srun(self, words: list[str]) -> Iterator[Finding]:
        known = words[
            : next((index for index, word in enumerate(words) if word.startswith(UNKNOWN)), len(words))
        ]
        for option in options.read(known, options.SRUN)[0]:
            yield from _option(option, self._line(option.name, "srun"))
        try:
            srun_line.wrap(words, {})
        except srun_line.AsStock as why:
            if str(why):
                fix = "start the training with a plain srun"
                yield Finding(
                    "slurm-out-of-reach", "warning", (self._line("srun"),), f"{why}, so nothing is saved", fix
                )

    def _trap(self, action: str, signals: list[str]) -> Iterator[Finding]:
        """A shell that waits for a command in the foreground runs no trap before we have held it."""
        is_for_sigterm = {each.upper().removeprefix("SIG") for each in signals} & {"TERM", "15"}
        waits = any(words[0] == "wait" for words in self._commands)
        function = rf"^\s*(function\s+)?{re.escape(action)}\b[^{{]*{{[^}}]*\bexit\b"
        exits = re.search(r"\bexit\b", action) or re.search(function, "\n".join(self._lines), re.MULTILINE)
        if is_for_sigterm and waits and action not in ("", "-") and not exits:
            cause = (
                "after this trap for SIGTERM, the lines after `wait` may run though training was cut short"
            )
            yield Finding(
                "slurm-trap", "warning", (self._line("trap"),), cause, "end the trap with `exit 143`"
            )

    def _output_folders(self) -> Iterator[Finding]:
        removed: set[str] = set()
        for words in self._commands:
            if words[0] == "rm":
                removed |= {each.removesuffix("*").rstrip("/") for each in words[1:] if UNKNOWN not in each}
            for word, after in zip(words, [*words[1:], ""], strict=True):
                if not (match := _OUTPUT_OPTION.fullmatch(word)):
                    continue
                folder, option = (match[1] or after).rstrip("/"), word.partition("=")[0]
                if folder in removed:
                    cause = f"each start of the job deletes {quoted(folder)}, with its checkpoints"
                    fix = 'delete it only if [ -z "$SLURM_RESTART_COUNT" ]'
                    if not any("SLURM_RESTART_COUNT" in line for line in self._lines):
                        yield Finding("slurm-output-deleted", "error", (self._line("rm "),), cause, fix)
                elif _NODE_LOCAL.match(folder) and not any(
                    "container-mounts" in line for line in self._lines
                ):
                    cause = f"{quoted(folder.replace(UNKNOWN, '*'))} is on one node, and the job may move"
                    yield Finding(
                        "slurm-output-local",
                        "warning",
                        (self._line(option),),
                        cause,
                        "use a shared file system",
                    )

    def _line(self, *texts: str) -> int:
        """The first line of code with one of these texts."""
        code = [
            (number, line) for number, line in enumerate(self._lines, 1) if not line.lstrip().startswith("#")
        ]
        return next((number for text in texts for number, line in code if text in line), 1)
