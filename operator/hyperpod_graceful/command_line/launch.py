"""How a container starts its training, as far as its command tells."""

import itertools
from dataclasses import dataclass

from hyperpod_graceful.command_line.agent_options import Options, Word, read_options
from hyperpod_graceful.command_line.programs import (
    AGENT,
    OTHER_LAUNCHERS,
    PYTHON,
    TORCHRUN,
    Program,
    programs,
)
from hyperpod_graceful.command_line.shell_words import Unreadable
from hyperpod_graceful.command_line.variables import UNKNOWN, Variables
from hyperpod_graceful.model.fields import Path, count, items
from hyperpod_graceful_patch.log import ignored
from hyperpod_graceful_patch.protocol import pod_files

_PIPES = ("|", "|&")
# Nothing is lost if these commands never run.
_NOOP = {"exit", "return", "wait", "sleep", "true", "false", ":", "[", "[[", "test", "set", "export", "tail"}
# These commands are known not to start the agent.
_UTILITIES = {*_NOOP, "echo", "printf", "date", "touch", "cp", "mv", "rm", "ls", "cat", "tee", "sync", "aws"}


@dataclass(frozen=True)
class Launch:
    launcher: str  # AGENT, TORCHRUN or PYTHON; where no agent is expected, any program
    path: Path
    options: Options
    certain: bool  # false if something outside the manifest can change what runs
    never_run: Word | None = None  # the first command that waits for the agent to end
    piped_into: Word | None = None  # the command whose exit code stands in for the launcher's


def find_launch(container: object, path: Path, variables: Variables) -> Launch | None:
    """Returns None if the command does not show how training starts."""
    found, certain = _programs(container, path, variables)
    agents = [at for at, program in enumerate(found) if program.name == AGENT and not _asks_for_help(program)]
    if agents:
        agent = found[agents[0]]
        if agent.blocks and len(agents) > 1:
            return None  # there are several calls in branches, and it is not known which one runs
        options = read_options(agent.arguments, agent.environment)
        never_run = _never_run(found[agents[0] :])
        return Launch(AGENT, agent.word.path, options, certain and options.complete, never_run)
    if any(AGENT in word.text for program in found for word in [program.word, *program.arguments]):
        return None  # started in a way that is not understood here
    return _other_launch(found, certain)


def find_launch_without_agent(container: object, path: Path, variables: Variables) -> Launch | None:
    """Takes the last launcher in the command, or else the last program that may train."""
    found, certain = _programs(container, path, variables)
    candidates = [
        at
        for at, program in enumerate(found)
        if program.name not in _UTILITIES and (at == 0 or found[at - 1].ends_with not in _PIPES)
    ]
    launchers = [at for at in candidates if _is_launcher(found[at])]
    if not candidates:
        return None
    at = (launchers or candidates)[-1]
    program, rest = found[at], found[at + 1 :]
    options = Options({}, complete=False, script=(program.word, *program.arguments))
    if program.name == TORCHRUN:
        options = read_options(program.arguments, program.environment)

    pipes = len(list(itertools.takewhile(lambda each: each.ends_with in _PIPES, found[at:-1])))
    text = " ".join(word.text for key in ("command", "args") for word in _words(container, path, key))
    passes_code_on = "pipefail" in text or "PIPESTATUS" in text
    piped_into = rest[pipes - 1].word if pipes and not passes_code_on else None
    certain = certain and options.complete and not program.blocks
    return Launch(program.name, program.word.path, options, certain, piped_into=piped_into)


def _is_launcher(program: Program) -> bool:
    return program.name in (TORCHRUN, *OTHER_LAUNCHERS) and not _asks_for_help(program)


def _programs(container: object, path: Path, variables: Variables) -> tuple[list[Program], bool]:
    """Also tells whether there is a `command`. Otherwise the image's entrypoint decides what `args` mean."""
    command, args = _words(container, path, "command"), _words(container, path, "args")
    # Only the last word of our entrypoint is compared, because other versions inject other words before it.
    texts = [word.text for word in command]
    if pod_files.POD_LAUNCHER in texts:
        command = command[texts.index(pod_files.POD_LAUNCHER) + 1 :]
    words = [Word(variables.expand(word.text), word.path) for word in [*command, *args]]
    try:
        return list(programs(words, variables)), bool(command)
    except Unreadable:
        ignored()
        return [], False


def _words(container: object, path: Path, key: str) -> list[Word]:
    return [Word(_text(item), (*path, key, at)) for at, item in enumerate(items(container, key))]


def _text(item: object) -> str:
    if isinstance(item, str):
        return item
    return UNKNOWN if count(item) is None else str(item)


def _asks_for_help(program: Program) -> bool:
    return [word.text for word in program.arguments] in (["--help"], ["-h"])


def _other_launch(found: list[Program], certain: bool) -> Launch | None:
    """Looks from the end, since torchrun or python may only prepare data for a script that follows."""
    last_python = None
    for program in reversed(found):
        if program.name == TORCHRUN:
            alone = certain and not last_python and not program.blocks
            return Launch(TORCHRUN, program.word.path, read_options([], {}), alone)
        if program.name == PYTHON:
            last_python = last_python or program
        elif program.name not in _UTILITIES:
            break
    if last_python is None:
        return None
    return Launch(PYTHON, last_python.word.path, read_options([], {}), certain=False)


def _never_run(found: list[Program]) -> Word | None:
    """The first command that waits for the agent, which is `found[0]`, to end."""
    agent = previous = found[0]
    for program in found[1:]:
        if previous.ends_with == "&" or program.blocks[: len(agent.blocks)] != agent.blocks:
            return None
        # What follows `||` is meant for a crash, and then it does run.
        if previous.ends_with == "||":
            return None
        if previous.ends_with not in _PIPES and program.name not in _NOOP:
            return program.word
        previous = program
    return None
