"""Reads a command line of srun or sbatch as far as its command, as their getopt does."""

import functools
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from ... import log

# The long options that take no value, or take one only after "=". Some are Pyxis's.
_SWITCHES = """
    contiguous exclusive help hold no-kill oom-kill-step overcommit oversubscribe nice propagate quiet
    reboot resv-ports spread-job stepmgr test-only usage use-min-nodes verbose version x11
    consolidate-segments spread-segments container-mount-home no-container-mount-home container-remap-root
    no-container-remap-root container-entrypoint no-container-entrypoint container-entrypoint-log
    container-writable container-readonly
"""
_SRUN_SWITCHES = """
    async bcast compress debugger-test disable-status exact external-launcher immediate interactive
    kill-on-bad-exit label multi-prog no-allocate overlap preserve-env pty quit-on-interrupt send-libs
    unbuffered wait-for-children whole
"""
_SBATCH_SWITCHES = "external get-user-env ignore-pbs no-requeue parsable requeue wait"
# These take a value, though --help shows none, or though they begin a switch's name.
_VALUED = ("container", "container-id", "export", "wait", "wrap")


@dataclass(frozen=True)
class Syntax:
    switches: frozenset[str]
    valued_letters: str
    optional_letters: str


SRUN = Syntax(frozenset(f"{_SWITCHES} {_SRUN_SWITCHES}".split()), "AbDMCScdmexBGiJLTFwNnopqrtW", "IKk")
SBATCH = Syntax(frozenset(f"{_SWITCHES} {_SBATCH_SWITCHES}".split()), "AabDMCScdmexBGiJLFwNnopqt", "k")


@dataclass(frozen=True)
class Option:
    name: str  # With its dashes, as it was typed.
    value: str | None
    words: range

    def means(self, long: str, letter: str = "", shortest: int = 0) -> bool:
        """Slurm takes any beginning of a name that fits no other. `shortest` is how long that must be."""
        is_short = bool(shortest) and len(self.name) >= shortest + 2 and f"--{long}".startswith(self.name)
        return is_short or self.name in (f"--{long}", f"-{letter}")


def read(words: Sequence[str], syntax: Syntax, program: str | None = None) -> tuple[list[Option], int]:
    """The options, and where the command begins. `program` is asked about options of a site's plugins."""
    options, at = [], 0
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        word, first, at = words[at], at, at + 1
        if word == "--":
            break
        found = _long(word, syntax, program) if word.startswith("--") else _short(word, syntax)
        for name, value, wants_next in found:
            if wants_next:
                value, at = (words[at], at + 1) if at < len(words) else (None, at)
            options.append(Option(name, value, range(first, at)))
    return options, at


def last(options: Sequence[Option], long: str, letter: str = "", shortest: int = 0) -> Option | None:
    return next((each for each in reversed(options) if each.means(long, letter, shortest)), None)


def without(words: Sequence[str], options: Sequence[Option], long: str, shortest: int = 0) -> list[str]:
    dropped = {index for each in options if each.means(long, shortest=shortest) for index in each.words}
    return [word for index, word in enumerate(words) if index not in dropped]


def only_prints(options: Sequence[Option]) -> bool:
    return any(last(options, *each) for each in (("help", "h"), ("usage", ""), ("version", "V")))


def _long(word: str, syntax: Syntax, program: str | None) -> list[tuple[str, str | None, bool]]:
    name, equals, value = word[2:].partition("=")
    if equals or name in syntax.switches:
        return [(f"--{name}", value if equals else None, False)]
    if name in _VALUED:
        return [(word, None, True)]
    if listed := re.search(rf"^ +(?:-\w, )?{re.escape(word)}(=|\[| |$)", _help(program), re.MULTILINE):
        return [(word, None, listed[1] == "=")]
    return [(word, None, not any(each.startswith(name) for each in syntax.switches))]


def _short(word: str, syntax: Syntax) -> list[tuple[str, str | None, bool]]:
    found: list[tuple[str, str | None, bool]] = []
    for index, letter in enumerate(word[1:], 2):
        if letter in syntax.valued_letters + syntax.optional_letters:
            rest = word[index:]
            return [*found, (f"-{letter}", rest or None, not rest and letter in syntax.valued_letters)]
        found.append((f"-{letter}", None, False))
    return found


@functools.cache
def _help(program: str | None) -> str:
    if program:
        with log.suppress(OSError):
            done = subprocess.run([program, "--help"], stdin=subprocess.DEVNULL, capture_output=True)
            return done.stdout.decode(errors="replace")
    return ""
