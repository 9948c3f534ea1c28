"""Mistakes in annotations."""

from collections.abc import Iterator

from hyperpod_graceful.model import settings
from hyperpod_graceful.model.fields import Path, mapping
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.names import PREFIX
from hyperpod_graceful.model.values import quoted

_LONGEST_KEY = 317  # Kubernetes' limit; looking for near misses in a longer one would be slow


def readable(annotations: object) -> dict[str, str]:
    """The annotations as text, so that an unquoted value still counts as what was meant."""
    return {key: _text(value) for key, value in mapping(annotations).items() if len(key) <= _LONGEST_KEY}


def check_annotations(owner: object, path: Path) -> Iterator[Finding]:
    """Checks the metadata of a job or of a pod template."""
    annotations = mapping(owner, "metadata", "annotations")
    place = (*path, "metadata", "annotations")
    for key, value in annotations.items():
        if value is not None and not isinstance(value, str):
            kind = {bool: "a boolean", int: "a number", float: "a number"}.get(type(value), "a structure")
            cause = f"the value of {quoted(key)} is {kind}, and Kubernetes accepts only strings there"
            yield Finding("unquoted-annotation", "error", (*place, key), cause, "put the value in quotes")

    for problem in settings.problems(readable(annotations)):
        code, part = ("unknown-annotation", "key") if problem.unknown_key else ("bad-annotation", "value")
        yield Finding(code, "warning", (*place, problem.key), problem.message, f"correct the {part}")

    for key in mapping(owner, "metadata", "labels"):
        if key.startswith(PREFIX) and key.removeprefix(PREFIX) in settings.READERS:
            cause, fix = f"{key} has no effect as a label", "move it to metadata.annotations"
            yield Finding("annotation-as-label", "warning", (*path, "metadata", "labels", key), cause, fix)


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    return str(value) if isinstance(value, int | float) and abs(value) < 1e18 else ""
