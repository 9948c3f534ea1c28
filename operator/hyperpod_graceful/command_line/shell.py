"""The simple commands of a shell script, in order, and the blocks that they are in."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from hyperpod_graceful.command_line.shell_words import ASSIGNMENT, Lexer, Operator, Unreadable
from hyperpod_graceful.command_line.variables import UNKNOWN, Variables

_OPENS = {"if", "while", "until", "for", "select", "case", "{"}
_CLOSES = {"fi", "done", "esac", "}"}
_KEYWORDS = {*_OPENS, *_CLOSES, "then", "do", "else", "elif", "!"}
_DECLARES = {"export", "declare", "readonly", "local", "typeset"}
_MAY_ASSIGN = {"source", ".", "eval", "read", "unset", "let", "getopts", UNKNOWN}
_DEEPEST = 32


@dataclass(frozen=True)
class Command:
    words: list[str]
    ends_with: str  # the operator after it
    blocks: tuple[int, ...]  # a number for each branch, loop, group or function around it


def commands(script: str, variables: Variables) -> Iterator[Command]:
    """Raises Unreadable. While a command is being looked at, `variables` are as that command sees them."""
    blocks = _Blocks()
    words: list[str] = []
    for token in itertools.chain(Lexer(script, variables).tokens(), [Operator("\n")]):
        if isinstance(token, Operator):
            if token == ")" and blocks.kinds[-1:] == ["case"]:
                words = []  # they were a pattern, not a command
            if words and token != "(":  # a word before ( is a function's name
                yield Command(words, str(token), blocks.numbers)
                _assign(words, variables, always_runs=not blocks.numbers and not blocks.after_test)
            blocks.follow_operator(token, after_command=bool(words))
            words = []
        elif token in _KEYWORDS and (not words or words[0] == "function"):
            words = []
            blocks.follow_keyword(token)
            if token in ("for", "select"):
                variables.forget_values()
                words = [":"]  # what follows is a list of values, not a command
        else:
            words.append(token)


def _assign(words: list[str], variables: Variables, always_runs: bool) -> None:
    program = next((word for word in words if not ASSIGNMENT.match(word)), None)
    if program in _MAY_ASSIGN:
        variables.forget_values()
    elif program is None or program in _DECLARES:
        for match in filter(None, map(ASSIGNMENT.match, words)):
            known = always_runs and not match[2]  # += adds to a value that the image may have set
            variables.assign(match[1], match.string[match.end() :] if known else UNKNOWN)


class _Blocks:
    """The branches, loops, groups and functions that are open at one place in a script."""

    def __init__(self) -> None:
        self.kinds: list[str] = []
        self.numbers: tuple[int, ...] = ()
        self.after_test = False  # after && or ||, so the next command may not run
        self._counter = itertools.count()

    def follow_keyword(self, word: str) -> None:
        if word in _CLOSES or word in ("else", "elif"):
            self._close()
        if word in _OPENS or word in ("else", "elif"):
            self._enter(word)

    def follow_operator(self, operator: str, after_command: bool) -> None:
        if operator == "(":
            self._enter("(")
        elif operator == ";;":
            self._close()
            self._enter("case")
        elif operator == ")" and self.kinds[-1:] == ["("]:
            self._close()
        if after_command or operator != "\n":
            self.after_test = operator in ("&&", "||")

    def _enter(self, kind: str) -> None:
        if len(self.kinds) == _DEEPEST:
            raise Unreadable
        self.kinds.append(kind)
        self.numbers += (next(self._counter),)

    def _close(self) -> None:
        if not self.kinds:
            raise Unreadable
        self.kinds.pop()
        self.numbers = self.numbers[:-1]
