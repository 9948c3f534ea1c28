"""YAML for the values that are added to a file."""

import io
import json
import re
import sys
import textwrap
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from hyperpod_graceful.cli.manifests.scalars import unquoted_value

_DATE_OR_TIME = re.compile(r"[-+]?[0-9][-:._0-9]*")  # strings to Kubernetes, but not to every YAML 1.1 tool


def block(value: object, column: int, dash_offset: int) -> str:
    """Lines that start at `column`, without the first one's indentation and the last one's line break."""
    text = textwrap.dedent(_dump(_with_quotes(value), dash_offset))
    return text.replace("\n", "\n" + " " * column)


def flow(collection: Any) -> str:
    """A list or a mapping on one line, without its brackets. Quoted throughout, so JSON stays JSON."""
    if isinstance(collection, dict):
        return ", ".join(f"{_inline(key)}: {_inline(item)}" for key, item in collection.items())
    return ", ".join(map(_inline, collection))


def _inline(value: object) -> str:
    if isinstance(value, dict | list):
        return f"[{flow(value)}]" if isinstance(value, list) else f"{{{flow(value)}}}"
    return _dump(DoubleQuotedScalarString(value)) if isinstance(value, str) else json.dumps(value)


def _dump(value: object, dash_offset: int = 0) -> str:
    yaml, stream = YAML(), io.StringIO()
    yaml.width = sys.maxsize
    yaml.indent(mapping=2, sequence=dash_offset + 2, offset=dash_offset)
    yaml.dump(value, stream)
    return stream.getvalue().rstrip("\n")


def _with_quotes(value: Any) -> Any:
    """A copy that shares nothing, so that ruamel makes up no anchors."""
    if isinstance(value, dict):
        return {_with_quotes(key): _with_quotes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_quotes(item) for item in value]
    return DoubleQuotedScalarString(value) if isinstance(value, str) and _needs_quotes(value) else value


def _needs_quotes(text: str) -> bool:
    """ruamel quotes for YAML 1.2, and would leave `on` bare."""
    return unquoted_value(text) != text or not text.isprintable() or bool(_DATE_OR_TIME.fullmatch(text))
