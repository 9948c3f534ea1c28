"""Finds what a templating step should have filled in."""

import re
from collections.abc import Iterator

from hyperpod_graceful.model.fields import Path
from hyperpod_graceful.model.values import quoted

UNRENDERED = "this is an unrendered {{ ... }} template; pass the output of `helm template` instead"

_VARIABLE = re.compile(r"\$\{[A-Za-z_][^{}]{0,80}\}|\$[A-Z_][A-Z0-9_]{1,80}")
_TEMPLATE = re.compile(r"\{\{.{0,200}?\}\}")
_HELM_OBJECT = re.compile(r"\{\{[^{}]{0,80}\.(?:Values|Release|Chart)\.")
# Under these keys a script, a pattern or a note may hold such text on purpose.
_FREE_TEXT = {"command", "args", "env", "annotations", "logMonitoringConfiguration", "volumeAttributes"}
_WRITTEN_BY_THE_CLUSTER = {"status", "managedFields"}


def placeholders(value: object, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Yields the path of each placeholder, with a message."""
    if isinstance(value, dict):
        for key, child in value.items():
            if key not in _WRITTEN_BY_THE_CLUSTER:
                yield from placeholders(child, (*path, key))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from placeholders(child, (*path, index))
    elif isinstance(value, str):
        free = not _FREE_TEXT.isdisjoint(path)
        if (_HELM_OBJECT if free else _TEMPLATE).search(value):
            yield path, UNRENDERED
        elif not free and (variable := _VARIABLE.search(value)):
            yield path, f"{quoted(variable[0])} is an unexpanded placeholder; fill it in, as envsubst does"
