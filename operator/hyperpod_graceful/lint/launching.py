"""Mistakes in how a container starts its ranks, in the kinds of job that have no agent."""

from collections.abc import Iterator

from hyperpod_graceful.command_line.agent_options import NNODES, NO_PYTHON, NPROC, Word, script_option
from hyperpod_graceful.command_line.launch import Launch
from hyperpod_graceful.command_line.programs import TORCHRUN
from hyperpod_graceful.command_line.variables import UNKNOWN
from hyperpod_graceful.kinds.kind import Group
from hyperpod_graceful.kinds.ranks import check_against_gpus, check_against_pods, single_process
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


def check_nodes(launch: Launch | None, right: set[int]) -> Iterator[Finding]:
    """With too many nodes the launcher waits for ever, and with too few some pods never join."""
    if launch and (nodes := launch.options.values.get(NNODES)):
        yield from check_against_pods("--nnodes", nodes, right)
    elif (
        launch
        and launch.launcher == "accelerate"
        and (nodes := script_option(launch.options.script, ("num-machines",)))
    ):
        yield from check_against_pods("--num_machines", nodes, right)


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
        yield single_process(launch, f"there are {group.gpus.number} GPUs", group.gpus.number)


def _compare(group: Group, source: str, ranks: Word | None, level: Level) -> Iterator[Finding]:
    """Words such as `auto`, and placeholders, are no mistake that the manifest shows."""
    if ranks and (number := count(ranks.text)):
        yield from check_against_gpus(source, number, group.gpus, ranks.path, level)


def _name(ranks_of_job: Word) -> str:
    return str(ranks_of_job.path[-1])
