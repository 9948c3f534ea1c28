"""Runs the YAML and JSON parsers, and turns their complaints into the likely cause."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from hyperpod_graceful.manifests.placeholders import UNRENDERED
from hyperpod_graceful.manifests.source import Source
from hyperpod_graceful.model.errors import InputError

_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*["/]|\s*//')
_BLANK = re.compile(r"\s*")


class _NoBreakSpace(Exception):
    """A no-break space stands where a space was meant. The argument is its offset."""


class _Scanner(Scanner):
    def scan_to_next_token(self) -> None:
        """Accepts a tab after a key or a value, as YAML and Kubernetes do and ruamel does not."""
        super().scan_to_next_token()
        while self.reader.peek() == "\t" and not self.allow_simple_key:
            self.reader.forward()
            super().scan_to_next_token()

    def scan_plain(self) -> Any:
        """Refuses a no-break space that stands for a space: YAML would silently take it as text."""
        token = super().scan_plain()
        if re.match(r"(?:-|\S+:)?\u00a0", token.value):
            raise _NoBreakSpace(token.start_mark.index)
        return token


def json_spans(source: Source) -> list[tuple[int, int]]:
    """Where each value is, if the file is JSON. There may be several, as `jq` prints them."""
    text = source.text
    if not _JSON_START.match(text) or "\n---" in text:
        return []
    spans, end = [], 0
    while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
        try:
            _, end = json.JSONDecoder().raw_decode(text, blank.end())
        except json.JSONDecodeError as error:
            raise explain(source, error.pos, f"this is not valid JSON: {error.msg}", tabs=False) from None
        except (RecursionError, ValueError):
            cause = "this JSON is nested too deeply, or has a huge number"
            raise explain(source, blank.end(), cause) from None
        spans.append((blank.end(), end))
    return spans


def yaml_events(source: Source, start: int, end: int) -> Iterator[Any]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    try:
        yield from yaml.parse(source.text[start:end])
    except _NoBreakSpace as error:
        cause = "this line has no-break spaces, as text copied from a web page does; use plain spaces"
        raise source.error(source.line_at(start + error.args[0]), cause) from None
    except ReaderError as error:
        cause = f"the control character U+{error.character:04X} is not allowed; is this a text file?"
        raise source.error(source.line_at(start + error.position), cause) from None
    except MarkedYAMLError as error:
        offset = start + error.problem_mark.index
        hint = "check the indentation here and on the line above"
        if error.context_mark and re.search("quoted|flow|simple key", error.context):
            offset, hint = start + error.context_mark.index, "is a quote, a bracket or a colon missing?"
        raise explain(source, offset, f"this is not valid YAML ({error.problem}); {hint}") from None
    except (AssertionError, ValueError, OverflowError):  # from `%YAML 1.9` and from escapes beyond Unicode
        raise InputError(f"{source.name}: a %YAML directive or a \\U escape is not valid") from None


def explain(source: Source, offset: int, cause: str, tabs: bool = True) -> InputError:
    """An error at that place. What the line holds often says more than the parser's own complaint."""
    text = source.text
    offset = min(offset, len(text) - 1)
    line = text[text.rfind("\n", 0, offset) + 1 : text.find("\n", offset)]
    if tabs and re.match(r" *\t", line):
        cause = "this line is indented with a tab; YAML allows only spaces"
    elif tabs and text[offset - 1] == "\t":
        cause = "there is a tab within this line; use a space, or put the value in quotes"
    elif line.startswith("```"):
        cause = "this is a Markdown code fence; remove it, and the one at the end"
    elif line.lstrip().startswith(("//", "/*")):
        cause = "neither JSON nor YAML has comments of this kind; remove it"
    elif re.search(r"\{\{[- .$a-z]", line):
        cause = UNRENDERED
    elif re.search(r"\$\{\w", line):
        cause += "; if the ${...} on this line is a placeholder, fill it in first"
    return source.error(source.line_at(offset), cause)
