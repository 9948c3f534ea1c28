"""What a command's words say about its launcher. `run` imports this, so it imports next to nothing."""

import re

LAUNCHERS = ("hyperpodrun", "torchrun", "accelerate", "deepspeed", "llamafactory-cli", "swift")

_AGENT = re.compile(r"\bhyperpodrun\b|\bhyperpod_elastic_agent\b")
# Where a shell expects a command. A package or an option of the same name does not match.
_COMMAND = r"(?:^|-l?c |[;&|(\n]\s*|\bexec )(?:\w+=\S* )*(?:\S*/)?"
_REMOTE = re.compile(
    _COMMAND + r"(mpirun|mpiexec|horovodrun|srun|ray|deepspeed(?= [^;&|\n]*(?:--hostfile|-H)\b))\s"
)


def names_agent(command: list[str]) -> bool:
    return bool(_AGENT.search(" ".join(command)))


def remote_launcher(command: list[str]) -> str | None:
    """The program in the command that starts ranks on other machines, where they are out of our reach."""
    text = " ".join(command)
    found = _REMOTE.search(text)
    is_local = found and found[1] == "deepspeed" and "--no_ssh" in text
    return found[1] if found and not is_local else None


def out_of_reach(launcher: str) -> str:
    return f"{launcher} starts ranks where we cannot reach them"


def is_launcher(arguments: list[str]) -> bool:
    """Whether a running program is a launcher, and so no rank."""
    modules = ("torch.distributed.run", "hyperpod_elastic_agent.run")
    return any(word.rpartition("/")[2] in (*LAUNCHERS, *modules) for word in arguments[:4])
