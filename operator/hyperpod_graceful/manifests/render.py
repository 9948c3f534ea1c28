"""YAML for the values that are added to a file."""

import io
import json
import re
import sys
import textwrap
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from hyperpod_graceful.manifests.scalars import unquoted_value

_DATE_OR_TIME = re.compile(r"[-+]?[0-9][-:._0-9]*")  # strings to Kubernetes, but not to every YAML 1.1 tool


def block(value: object, column: int, dash_offset: int) -> str:
    """Lines that start at `column`, without the first one's indentation and the last one's line break."""
    yaml, stream = YAML(), io.StringIO()
    yaml.width = sys.maxsize
    yaml.indent(mapping=2, sequence=dash_offset + 2, offset=dash_offset)
    yaml.dump(_with_quotes(value), stream)
    return textwrap.dedent(stream.getvalue()).rstrip("\n").replace("\n", "\n" + " " * column)


def flow(collection: object) -> str:
    """The items of a list or a mapping on one line, without the brackets around them."""
    return json.dumps(collection, ensure_ascii=False)[1:-1]


def _with_quotes(value: Any) -> Any:
    """Quotes what only YAML 1.2 reads as a string, such as `on`. As a copy, it needs no anchors."""
    if isinstance(value, dict):
        return {_with_quotes(key): _with_quotes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_quotes(item) for item in value]
    if isinstance(value, str) and (
        unquoted_value(value) != value or not value.isprintable() or _DATE_OR_TIME.fullmatch(value)
    ):
        return DoubleQuotedScalarString(value)
    return value
