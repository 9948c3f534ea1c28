"""A platform runs the job. Each has a folder here, with where records go and how a node is taken away."""

from ..config import PatchConfig
from .platform import Platform


def detect(config: PatchConfig) -> Platform:
    if config.slurm_step:
        from .slurm.task import Task

        return Task(config)
    if config.record:  # The injection names the file of the container's termination message.
        from .kubernetes.pod import Pod

        return Pod(config)
    return Platform()
