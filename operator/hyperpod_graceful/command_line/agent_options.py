"""Reads the agent's options as torchrun's parser does."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hyperpod_graceful.command_line.variables import UNKNOWN
from hyperpod_graceful.model.fields import Path

NPROC, NNODES = "nproc-per-node", "nnodes"
SHUTDOWN_TIMEOUT, INPROCESS = "shutdown-timeout", "inprocess-restart"
NO_PYTHON = "no-python"
SERVER_HOST, SERVER_PORT = "server-host", "server-port"
MAX_RESTARTS = "max-restarts"
FROM_ENVIRONMENT = {"PET_NPROC_PER_NODE": NPROC, "PET_NNODES": NNODES, "PET_MAX_RESTARTS": MAX_RESTARTS}

# Every other option takes a value, so options of newer versions need no entry here.
_SWITCHES = ("standalone", "module", NO_PYTHON, "run-path", "virtual-local-rank", INPROCESS)
# argparse accepts any unambiguous prefix of an option. This is the shortest for each that we read.
_SHORTEST = {
    NPROC: "np",
    NNODES: "nn",
    MAX_RESTARTS: "max",
    SHUTDOWN_TIMEOUT: "shutdown-t",
    INPROCESS: "inprocess-r",
    NO_PYTHON: "no-p",
    SERVER_HOST: "server-h",
    SERVER_PORT: "server-p",
}


class Word(NamedTuple):
    text: str
    path: Path  # the item of `command` or `args` that holds it


@dataclass(frozen=True)
class Options:
    values: dict[str, Word]
    complete: bool  # false if a variable of unknown value may hold more options
    script: tuple[Word, ...] = ()  # the training script and its arguments

    @property
    def nproc_after_script(self) -> bool:
        return any(_option(word.text.partition("=")[0]) == NPROC for word in self.script)


def read_options(words: Sequence[Word], environment: dict[str, Word]) -> Options:
    """`words` are those after the program's name. The options end at the training script."""
    values = {option: environment[name] for name, option in FROM_ENVIRONMENT.items() if name in environment}
    at = 0
    while at < len(words) and words[at].text.startswith(("-", UNKNOWN)) and words[at].text != "--":
        word = words[at]
        at += 1
        flag, equals, value = word.text.partition("=")
        if UNKNOWN in flag:
            if word.text.endswith((".py", ".sh")):
                break  # it is the script, as in $FOLDER/train.py
            return Options(values, complete=False)
        if not equals and _takes_value(flag) and at < len(words) and not words[at].text.startswith("--"):
            value = words[at].text
            at += 1
        if option := _option(flag):
            values[option] = Word(value, word.path)
    return Options(values, complete=True, script=tuple(words[at:]))


def script_option(words: Sequence[Word], names: Sequence[str]) -> Word | None:
    """The last value that the training script gets for one of these options; empty for a bare switch."""
    found = None
    for word, following in itertools.zip_longest(words, words[1:]):
        flag, equals, value = word.text.partition("=")
        if _name(flag) in names:
            has_value = not equals and following and not following.text.startswith("--")
            found = following if has_value else Word(value, word.path)
    return found


def _name(flag: str) -> str:
    return flag[2:].replace("_", "-") if flag.startswith("--") else ""


def _option(flag: str) -> str | None:
    name = _name(flag)
    matches = (full for full, short in _SHORTEST.items() if name.startswith(short) and full.startswith(name))
    return next(matches, None)


def _takes_value(flag: str) -> bool:
    if name := _name(flag):
        return not any(switch.startswith(name) for switch in _SWITCHES)
    return flag in ("-r", "-t")
