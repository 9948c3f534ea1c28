"""The programs that a container's command runs, seen through shells and wrappers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hyperpod_graceful.command_line import shell
from hyperpod_graceful.command_line.agent_options import FROM_ENVIRONMENT, Word
from hyperpod_graceful.command_line.shell_words import ASSIGNMENT, Unreadable
from hyperpod_graceful.command_line.variables import LONGEST_ARGUMENT, Variables

AGENT, TORCHRUN, PYTHON = "hyperpodrun", "torchrun", "python"
OTHER_LAUNCHERS = ("accelerate", "deepspeed", "llamafactory-cli", "swift")

_MODULES = {
    "hyperpod_elastic_agent.run": AGENT,
    "torch.distributed.run": TORCHRUN,
    "torch.distributed.launch": TORCHRUN,
}
_SHELLS = {"sh", "bash", "dash", "ash", "zsh"}
_WRAP_WITH_RUN = {"uv", "poetry", "pixi", "conda", "mamba", "micromamba"}  # wrappers only with `run`
_WRAPPERS = {
    *("exec", "env", "time", "timeout", "nohup", "nice", "setsid", "stdbuf", "numactl", "taskset"),
    *("tini", "dumb-init", "hyperpod-graceful", *_WRAP_WITH_RUN),
}
_DEEPEST_SHELL = 3
_MOST_COMMANDS = 1000  # bounds the time that a script takes in the webhook


@dataclass(frozen=True)
class Program:
    name: str  # without its folder
    word: Word
    arguments: list[Word]
    environment: dict[str, Word]  # only what the agent reads options from
    ends_with: str = "\n"
    blocks: tuple[int, ...] = ()


def programs(words: list[Word], variables: Variables, depth: int = 0) -> Iterator[Program]:
    """Yields the programs in the order of the script. Raises Unreadable for a script that cannot be read."""
    start = _program_index(words)
    if start == len(words):
        return
    word, arguments = words[start], words[start + 1 :]
    name = _name(word)
    assigned = {
        match[1]: match.string[match.end() :] for w in words[:start] if (match := ASSIGNMENT.match(w.text))
    }
    if name in _SHELLS and (script := _script(arguments)):
        for variable, value in assigned.items():
            variables.assign(variable, value)
        yield from _script_programs(script, variables, depth)
        if depth:
            variables.forget_values()  # what the inner shell assigned has ended with it
        return
    if name == PYTHON:
        name, arguments = _python_program(arguments)
    environment = {
        variable: Word(assigned.get(variable) or variables.value(variable), word.path)
        for variable in FROM_ENVIRONMENT
        if variable in assigned or variable in variables
    }
    yield Program(name, word, arguments, environment)


def _script_programs(script: Word, variables: Variables, depth: int) -> Iterator[Program]:
    if depth == _DEEPEST_SHELL or len(script.text) > LONGEST_ARGUMENT:
        raise Unreadable
    for number, command in enumerate(shell.commands(script.text, variables)):
        if number == _MOST_COMMANDS:
            raise Unreadable
        inner = list(programs([Word(text, script.path) for text in command.words], variables, depth + 1))
        for program in inner:
            # An inner script's last command ends as the shell that runs it does.
            ends_with = command.ends_with if program is inner[-1] else program.ends_with
            yield replace(program, ends_with=ends_with, blocks=(*command.blocks, *program.blocks))


def _name(word: Word) -> str:
    name = word.text.rpartition("/")[2]
    return PYTHON if re.fullmatch(r"python[0-9.]{0,5}", name) else name


def _program_index(words: list[Word]) -> int:
    """Each wrapper has options of its own, so behind one only programs that matter are recognised."""
    first = next((at for at, word in enumerate(words) if not ASSIGNMENT.match(word.text)), len(words))
    name = _name(words[first]) if first < len(words) else ""
    if name not in _WRAPPERS or (name in _WRAP_WITH_RUN and all(word.text != "run" for word in words)):
        return first
    for at in range(first + 1, len(words)):
        if words[at].text.endswith(".sh"):
            return at  # the words after it are the script's own
        if _name(words[at]) in (AGENT, TORCHRUN, PYTHON, *_SHELLS) and words[at - 1].text != "--python":
            return at
    # Other launchers are looked for last, because packages and environments have the same names.
    return next((at for at in range(len(words) - 1, first, -1) if _is_other_launcher(words, at)), first)


def _is_other_launcher(words: list[Word], at: int) -> bool:
    return _name(words[at]) in OTHER_LAUNCHERS and not words[at - 1].text.startswith("--with")


def _script(arguments: list[Word]) -> Word | None:
    """The script of `sh -c SCRIPT`, also with options such as `-lc` and `-euo pipefail`."""
    inline = is_value = False
    for word in arguments:
        if is_value:
            is_value = False
        elif not word.text.startswith(("-", "+")):
            return word if inline else None
        elif not word.text.startswith("--"):
            inline = inline or "c" in word.text
            is_value = "o" in word.text.lower()
    return None


def _python_program(arguments: list[Word]) -> tuple[str, list[Word]]:
    is_value = False
    for at, word in enumerate(arguments):
        if is_value or word.text.startswith("-"):
            is_value = word.text in ("-W", "-X")
            if word.text.startswith("-m") and word.text[2:] in _MODULES:
                return _MODULES[word.text[2:]], arguments[at + 1 :]
        else:
            name = _MODULES.get(word.text, _name(word))
            return (name, arguments[at + 1 :]) if name in (AGENT, TORCHRUN) else (PYTHON, arguments)
    return PYTHON, arguments
