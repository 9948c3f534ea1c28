"""Finds a job whose structure is broken, most often by lost indentation.

It covers what the checks and the injection read. The rest is for the API server to judge.
"""

from collections.abc import Iterator
from typing import Any

from hyperpod_graceful.kinds.kind import POD_TEMPLATE, Kind
from hyperpod_graceful.model.fields import SCALAR, Path
from hyperpod_graceful.model.findings import path_text
from hyperpod_graceful.model.names import PREFIX, Json

# A dict is a mapping, a list is a list of its one item, and a type is that type.
_METADATA = {"annotations": dict, "labels": dict}
_CONTAINER = {
    "name": str,
    "restartPolicy": SCALAR,
    "command": [SCALAR],
    "args": [SCALAR],
    "env": [{"name": SCALAR, "value": SCALAR}],
    "ports": [{"containerPort": SCALAR}],
    "volumeMounts": [dict],
    "resources": {"limits": dict, "requests": dict},
    "lifecycle": {"preStop": {"exec": {"command": [SCALAR]}, "sleep": {"seconds": int}}},
}
_POD = {
    "containers": [_CONTAINER],
    "initContainers": [_CONTAINER],
    "volumes": [dict],
    "imagePullSecrets": [dict],
    "securityContext": dict,
    "restartPolicy": SCALAR,
    "terminationGracePeriodSeconds": int,
}
_TEMPLATE = {"metadata": _METADATA, "spec": _POD}
_REQUIRED = {"spec", "containers", "name", "seconds"}
# Anywhere but in their places, these keys and those of the kind's spec are a sign of lost indentation.
_MISPLACEABLE = {
    *("annotations", "containers", "terminationGracePeriodSeconds"),
    *("command", "args", "env", "limits", "requests"),
}
_FOUND_ANYWHERE = {"name"}
_NAMES = {dict: "a mapping", list: "a list", str: "a string", int: "a whole number", SCALAR: "a single value"}
_HINT = "check the indentation"


def shape_problems(kind: Kind, job: Json) -> Iterator[tuple[Path, str]]:
    """Yields the path of each field that does not fit the kind's shape, with a message."""
    required = {*_REQUIRED, *kind.required_keys}
    misplaceable = {*_MISPLACEABLE, *_keys(kind.spec_shape)} - _FOUND_ANYWHERE

    def problems(value: Any, shape: Any, path: Path) -> Iterator[tuple[Path, str]]:
        shape = _TEMPLATE if shape is POD_TEMPLATE else shape
        expected: Any = type(shape) if isinstance(shape, dict | list) else shape
        if not isinstance(value, expected):
            hint = "put it in quotes" if expected in (str, SCALAR) else _HINT
            yield path, f"{path_text(path)} must be {_NAMES[expected]}; {hint}"
        elif isinstance(shape, list):
            for index, item in enumerate(value):
                yield from problems(item, shape[0], (*path, index))
        elif isinstance(shape, dict):
            for key in value:
                if key not in shape and (key in misplaceable or key.startswith(PREFIX)):
                    yield (*path, key), f"{path_text((key,))} does not belong in {_owner(path)}; {_HINT}"
            for key, inner in shape.items():
                if key in required and value.get(key) in (None, []):
                    yield (*path, key), f"{_owner(path)} has no {key}; {_HINT}"
                elif value.get(key) is not None:
                    yield from problems(value[key], inner, (*path, key))

    yield from problems(job, {"metadata": _METADATA, "spec": kind.spec_shape}, ())
    for template in kind.templates(job):  # Some are under keys that the user names.
        yield from problems(template.body, POD_TEMPLATE, template.path)


def _keys(shape: object) -> list[str]:
    if isinstance(shape, dict):
        return [*shape, *(key for inner in shape.values() for key in _keys(inner))]
    return _keys(shape[0]) if isinstance(shape, list) else []


def _owner(path: Path) -> str:
    return path_text(path) or "the job's top level"
