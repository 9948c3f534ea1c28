"""What a command's words say about its host. `run` imports this, so it imports next to nothing."""

import re

from .. import variables

LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "llamafactory-cli", "swift")

_AGENT = re.compile(r"\bhyperpodrun\b|\bhyperpod_elastic_agent\b")
_LAUNCHER = re.compile(
    r"(^|[\s/;&|(])(torchrun|accelerate launch|llamafactory-cli|swift (sft|pt|rlhf)"
    r"|torch\.distributed\.(run|launch))(\s|$)"
)
# Where a shell expects a command. A package or an option of the same name does not match.
_COMMAND = r"(?:^|-l?c |[;&|(\n]\s*|\bexec )(?:\w+=\S* )*(?:\S*/)?"
_DEEPSPEED = re.compile(_COMMAND + r"deepspeed\s")
_REMOTE = re.compile(
    _COMMAND + r"(mpirun|mpiexec|horovodrun|srun|ray|deepspeed(?= [^;&|\n]*(?:--hostfile|-H)\b))\s"
)


def parent_mode(command: list[str]) -> str | None:
    """The value of variables.PARENT for a command, or None if it starts the agent."""
    text = " ".join(command)
    if _AGENT.search(text):
        return None
    is_known = _LAUNCHER.search(text) or _DEEPSPEED.search(text) or remote_launcher(command)
    return variables.ALWAYS if is_known else variables.AUTO


def remote_launcher(command: list[str]) -> str | None:
    """The program in the command that starts ranks on other machines, where they are out of our reach."""
    text = " ".join(command)
    found = _REMOTE.search(text)
    is_local = found and found[1] == "deepspeed" and "--no_ssh" in text
    return found[1] if found and not is_local else None


def out_of_reach(launcher: str) -> str:
    return f"{launcher} starts ranks where we cannot reach them"
