"""How the commands print: JSON or YAML for programs, and tables and colour for people."""

import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import click

from hyperpod_graceful.model.check_results import CheckResult
from hyperpod_graceful.model.names import NAME, Json
from hyperpod_graceful_patch.protocol.codec import printable

_COLOURS = {
    **dict.fromkeys(("completed", "running"), "green"),
    **dict.fromkeys(("failed", "timed-out", "unknown", "stalled"), "red"),
    **dict.fromkeys(("deleted", "suspended", "interrupted", "cancelled", "requeued"), "yellow"),
}


def print_data(value: object, output: str) -> None:
    """`output` is "json" or "yaml"."""
    text = json.dumps(value, indent=2)
    if output != "json":
        from hyperpod_graceful.manifests import render  # slow to import

        text = render.block(json.loads(text), column=0, dash_offset=0)
    print(text, flush=True)


def print_note(text: str) -> None:
    """Notes go to standard error, so that they never spoil the JSON or YAML on standard output."""
    print(f"{NAME}: {text}", file=sys.stderr)


def coloured(text: str, colour: str | None) -> str:
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, fg=colour) if colour and wanted else text


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns, as kubectl prints them. The first row is the heading, and None shows as a dash."""
    lines = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    sizes = [[len(click.unstyle(cell)) for cell in line] for line in lines]
    widths = [max(column) for column in zip(*sizes, strict=True)]

    def padded(cell: str, width: int) -> str:
        return cell + " " * (width - len(click.unstyle(cell)))

    return "\n".join("   ".join(map(padded, line, widths)).rstrip() for line in lines)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """The two largest units, as in 2h13m."""
    whole = max(0, round(seconds))
    for size, unit, smaller_size, smaller in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if whole >= size:
            rest = whole % size // smaller_size
            return f"{whole // size}{unit}" + (f"{rest}{smaller}" if rest else "")
    return f"{whole}s"


def verdict_word(word: str) -> str:
    return coloured(printable(word), _COLOURS.get(word))


def clock(at: float, now: float) -> str:
    """In local time, with the date unless it is today."""
    if not 0 < at < 1e11:
        return "an unknown time"
    then = time.localtime(at)
    return time.strftime("%H:%M:%S" if then[:3] == time.localtime(now)[:3] else "%Y-%m-%d %H:%M:%S", then)


def print_checks(results: Iterable[tuple[str, CheckResult]], output: str) -> list[Json]:
    """As text, each is printed as soon as it is known. Returns them as data."""
    found = []
    for name, result in results:
        found.append({"name": name, **asdict(result)})
        if output == "text":
            _print_check(name, result)
    return found


def _print_check(name: str, result: CheckResult) -> None:
    status = f"{'FAIL' if result.status == 'fail' else result.status:<5}"
    if result.status != "skip":
        status = coloured(status, {"ok": "green", "warn": "yellow", "fail": "red"}[result.status])
    print(f"{status} {name}: {result.detail}", flush=True)
    if result.fix:
        print(f"      Fix: {result.fix}")
