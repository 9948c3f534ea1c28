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
            if token == ")" and blocks.innermost == "case":
                words = []  # a pattern
            if words and token != "(":  # before a bracket stands a function's name
                yield Command(words, str(token), blocks.numbers)
                _assign(words, variables, surely=not blocks.numbers and blocks.unconditional)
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


def _assign(words: list[str], variables: Variables, surely: bool) -> None:
    program = next((word for word in words if not ASSIGNMENT.match(word)), None)
    if program in _MAY_ASSIGN:
        variables.forget_values()
    elif program is None or program in _DECLARES:
        for match in filter(None, map(ASSIGNMENT.match, words)):
            variables.assign(match[1], match.string[match.end() :] if surely and not match[2] else UNKNOWN)


class _Blocks:
    def __init__(self) -> None:
        self._open: list[tuple[str, int]] = []
        self._counter = itertools.count()
        self._after_test = False

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(number for _, number in self._open)

    @property
    def innermost(self) -> str:
        return self._open[-1][0] if self._open else ""

    @property
    def unconditional(self) -> bool:
        return not self._after_test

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
        elif operator == ")" and self.innermost == "(":
            self._close()
        if after_command or operator != "\n":
            self._after_test = operator in ("&&", "||")

    def _enter(self, kind: str) -> None:
        if len(self._open) == _DEEPEST:
            raise Unreadable
        self._open.append((kind, next(self._counter)))

    def _close(self) -> None:
        if not self._open:
            raise Unreadable
        self._open.pop()
