"""Mistakes in how a container starts its ranks, in the kinds of job that have no agent."""

from collections.abc import Iterator

from hyperpod_graceful.command_line.agent_options import NO_PYTHON, NPROC, Word, script_option
from hyperpod_graceful.command_line.launch import Launch
from hyperpod_graceful.command_line.programs import TORCHRUN
from hyperpod_graceful.command_line.variables import UNKNOWN
from hyperpod_graceful.kinds.kind import Group
from hyperpod_graceful.kinds.ranks import check_against_gpus
from hyperpod_graceful.model.fields import count, field
from hyperpod_graceful.model.findings import Finding, Level
from hyperpod_graceful.model.values import quoted


def check_launch(group: Group, ranks_of_job: Word | None) -> Iterator[Finding]:
    """`ranks_of_job` is the field that the job's controller passes on to torchrun, if it passes one."""
    launch = group.launch
    if launch and launch.piped_into:
        name = quoted(launch.piped_into.text.replace(UNKNOWN, "$..."), 30)
        cause = f"a pipe exits with the code of {name}, so if training fails the job still succeeds"
        fix = "run the script with bash, and start it with set -o pipefail"
        yield Finding("pipe-hides-failure", "warning", launch.path, cause, fix)

    if launch and launch.launcher == TORCHRUN:
        yield from _check_torchrun(group, launch, ranks_of_job)
    elif launch and launch.launcher == "deepspeed":
        option = script_option(launch.options.script, ("num-gpus",))
        yield from _compare(group, "--num_gpus", option, "warning")
    elif ranks_of_job:
        # A launcher that the manifest does not show probably follows the job's field.
        yield from _compare(group, _name(ranks_of_job), ranks_of_job, "warning")


def _check_torchrun(group: Group, launch: Launch, ranks_of_job: Word | None) -> Iterator[Finding]:
    options = launch.options
    level: Level = "error" if launch.certain else "warning"
    option = options.values.get(NPROC)
    if NO_PYTHON in options.values and (option is None or count(option.text) == 1):
        return  # Its only worker may start the ranks itself.
    if option:
        yield from _compare(group, "--nproc_per_node", option, level)
    elif ranks_of_job:
        yield from _compare(group, _name(ranks_of_job), ranks_of_job, level)
    elif options.complete and group.gpus.number > 1 and not field(group.container, "envFrom"):
        gpus = group.gpus.number
        cause = f"torchrun gets no --nproc_per_node, so it starts one process although there are {gpus} GPUs"
        fix = f"add --nproc_per_node={gpus} before the script"
        if options.nproc_after_script:
            fix = "move --nproc_per_node before the script; what follows the script is the script's"
        yield Finding("single-process", "warning", launch.path, cause, fix)


def _compare(group: Group, source: str, ranks: Word | None, level: Level) -> Iterator[Finding]:
    """Words such as `auto`, and placeholders, are no mistake that the manifest shows."""
    if ranks and (number := count(ranks.text)):
        yield from check_against_gpus(source, number, group.gpus, ranks.path, level)


def _name(ranks_of_job: Word) -> str:
    return str(ranks_of_job.path[-1])
