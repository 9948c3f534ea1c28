"""How the commands print: JSON or YAML for programs, and tables and colour for people."""

import json
import os
import sys
from collections.abc import Sequence

import click

from hyperpod_graceful.model.names import NAME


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
