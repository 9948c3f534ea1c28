"""A batch script, as sbatch reads it."""

import itertools
import re
from collections.abc import Sequence

from hyperpod_graceful_patch.platforms.slurm import options
from hyperpod_graceful_patch.platforms.slurm.options import Option

_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_WORD = re.compile(rf"""\s*((?:\\.?|{_QUOTED}|[^\s#"'\\])+)""")
_PART = re.compile(rf"\\.?|{_QUOTED}")


def header(script: str) -> list[str]:
    """The lines after #! and before the first command. Only there does #SBATCH count."""
    lines = script.split("\n")[1:]
    return list(itertools.takewhile(lambda line: line.strip(" \t\r\v\f")[:1] in ("", "#"), lines))


def directives(script: str) -> list[tuple[int, Option]]:
    """Each option with its line. Raises ValueError, with the line, for a quote that is not closed."""
    placed = [
        (number, word)
        for number, line in enumerate(header(script), 2)
        if line.startswith("#SBATCH")
        for word in _words(line.removeprefix("#SBATCH"), number)
        if word not in ("hetjob", "packjob")
    ]
    found, _ = options.read([word for _, word in placed], options.SBATCH)
    return [(placed[each.words.start][0], each) for each in found]


def directive_word(text: str) -> str:
    """In quotes, since older versions of sbatch end a word even at a space that is escaped."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text.replace("\n", " ")) + '"'


def warning_signal(found: Sequence[Option]) -> tuple[str, int] | None:
    """What --signal asks for: a name or a number, and the seconds before the limit."""
    option = options.last(found, "signal", shortest=3)
    match = option and re.fullmatch(r"(?:[BR]+:)?(?:SIG)?(\w+)(?:@(\d+))?", (option.value or "").upper())
    return (match[1], int(match[2] or 60)) if match else None


def _words(text: str, line: int) -> list[str]:
    words, at = [], 0
    while match := _WORD.match(text, at):
        words.append(_PART.sub(_unquoted, match[1]))
        at = match.end()
    if text[at:].strip()[:1] not in ("", "#"):
        raise ValueError(line)
    return words


def _unquoted(part: re.Match[str]) -> str:
    return part[0][1:] if part[0].startswith("\\") else re.sub(r"\\(.)", r"\1", part[0][1:-1])
