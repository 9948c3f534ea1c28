"""Reads fields of a job that nobody has validated. A field of the wrong type counts as left out."""

import re
from collections.abc import Mapping
from typing import Any

from hyperpod_graceful.model.names import Json

Path = tuple[str | int, ...]  # the keys and indexes that lead to a field
SCALAR = (str, int, float)


def field(value: object, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def mapping(value: object, *keys: str) -> Json:
    found = field(value, *keys)
    return {k: v for k, v in found.items() if isinstance(k, str)} if isinstance(found, Mapping) else {}


def items(value: object, *keys: str) -> list[Any]:
    found = field(value, *keys)
    return found if isinstance(found, list) else []


def count(value: object) -> int | None:
    """A whole number, written as one or as a string."""
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\+?[0-9]{1,9}", value.strip()) else None
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e9:
        return int(value) if value == int(value) else None
    return None
