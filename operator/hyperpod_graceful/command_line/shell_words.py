"""Cuts a shell script into words and operators, in one pass.

shlex cannot tell `;` from `';'`, and knows neither `$(...)` nor here-documents. tree-sitter-bash (0.25)
misreads ordinary scripts: after `a | b | c`, it takes a next line with a redirection as arguments of `c`.
"""

import re
from collections.abc import Iterator

from hyperpod_graceful.command_line.variables import UNKNOWN, Variables

ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=")

_BLANKS = re.compile(r"(?:[ \t\r]+|\\\n)*(?:#[^\n]*)?")
_REDIRECTION = re.compile(r"(?:[0-9]{0,2}(<<<|<<-?|<&|>&|>>|>\||[<>](?!\())|&>>?)[ \t]*")
_OPERATOR = re.compile(r"&&|\|\||;;|\|&|[;&|()\n]")
_BARE_TEXT = re.compile(r"[^ \t\r\n;&|()<>'\"\\$`]+|'[^']*'")
_QUOTED_TEXT = re.compile(r"[^\"\\$`]+")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\}|[0-9@*#?$!-])")
_CLOSERS = {"(": ")", "{": "}", "`": "`", '"': '"', "'": "'"}


class Unreadable(Exception):
    """The script has a syntax error, or syntax that is not understood here."""


class Operator(str):
    """Such as `&&` or a line break, as opposed to a word that holds the same characters."""


class Lexer:
    """Variables are looked up as each word is reached, so the reader may assign between words."""

    def __init__(self, script: str, variables: Variables) -> None:
        self._script, self._variables = script, variables
        self._at = 0

    def tokens(self) -> Iterator[str]:
        """Words and operators. Comments, redirections and here-documents are dropped."""
        here_documents: list[str] = []
        while self._take(_BLANKS) and self._at < len(self._script):
            if redirection := self._take(_REDIRECTION):
                target = "".join(self._words())
                if redirection[1] in ("<<", "<<-"):
                    here_documents.append(target)
            elif operator := self._take(_OPERATOR):
                if operator[0] == "\n":
                    self._skip_here_documents(here_documents)
                    here_documents = []
                yield Operator(operator[0])
            else:
                yield from self._words()

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._script, self._at):
            self._at = match.end()
        return match

    def _ahead(self, *texts: str) -> bool:
        return self._script.startswith(texts, self._at)

    def _words(self) -> list[str]:
        """One word as written, which an unquoted variable can turn into several or none."""
        start = self._at
        assignment = ASSIGNMENT.match(self._script, start)
        words: list[list[str]] = [[]]
        while True:
            if text := self._take(_BARE_TEXT):
                words[-1].append(text[0].strip("'"))
            elif self._ahead('"'):
                words[-1].append(self._double_quoted())
            elif self._ahead("\\"):
                words[-1] += filter(None, [self._escaped()])
            elif self._ahead("$", "`", "<(", ">(") or (assignment and self._ahead("(")):
                value = self._expansion()
                first, *more = [value] if assignment else re.split(r"\s+", value)
                words[-1] += filter(None, [first])
                words += [[part] if part else [] for part in more]
            elif self._at == start:
                raise Unreadable
            else:
                return ["".join(parts) for parts in words if parts]

    def _double_quoted(self) -> str:
        parts = []
        self._at += 1
        while not self._ahead('"'):
            if text := self._take(_QUOTED_TEXT):
                parts.append(text[0])
            elif self._ahead("\\"):
                character = self._escaped()
                parts.append(character if character in '"\\$`' else "\\" + character)
            elif self._ahead("$", "`"):
                parts.append(self._expansion())
            else:
                raise Unreadable
        self._at += 1
        return "".join(parts)

    def _escaped(self) -> str:
        self._at += 2
        return self._script[self._at - 1 : self._at].strip("\n")

    def _expansion(self) -> str:
        if variable := self._take(_VARIABLE):
            return self._variables.value(variable[1] or variable[2] or "")
        if self._ahead("$", "<", ">"):
            self._at += 1
        if self._ahead("(", "{", "`"):
            self._skip_brackets()
        return UNKNOWN

    def _skip_brackets(self) -> None:
        closers: list[str] = []
        while self._at < len(self._script):
            character, inside = self._script[self._at], closers[-1] if closers else ""
            self._at += 1
            if character == inside:
                closers.pop()
                if not closers:
                    return
            elif inside == "'":
                continue
            elif character == "\\":
                self._at += 1
            elif character in _CLOSERS and (inside != '"' or self._script[self._at - 2] == "$"):
                closers.append(_CLOSERS[character])
        raise Unreadable

    def _skip_here_documents(self, delimiters: list[str]) -> None:
        for delimiter in delimiters:
            line = None
            while line != delimiter and self._at < len(self._script):
                end = self._script.find("\n", self._at) + 1 or len(self._script)
                line, self._at = self._script[self._at : end].strip(), end
