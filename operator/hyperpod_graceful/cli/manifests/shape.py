"""Finds a job whose structure is broken, most often by lost indentation.

It covers what the checks and the injection read. The rest is for the API server to judge.
"""

from collections.abc import Iterator
from typing import Any

from hyperpod_graceful.lint.finding import path_text
from hyperpod_graceful.model.fields import Path
from hyperpod_graceful.model.names import PREFIX

# A dict is a mapping, a list is a list of its one item, and a type is that type.
_ATOM = (str, int, float)
_METADATA = {"annotations": dict, "labels": dict}
_CONTAINER = {
    "name": str,
    "command": [_ATOM],
    "args": [_ATOM],
    "env": [{"name": _ATOM, "value": _ATOM}],
    "ports": [{"containerPort": _ATOM}],
    "volumeMounts": [dict],
    "resources": {"limits": dict, "requests": dict},
    "lifecycle": {"preStop": {"exec": {"command": [_ATOM]}, "sleep": {"seconds": int}}},
}
_POD = {
    "containers": [_CONTAINER],
    "initContainers": [_CONTAINER],
    "volumes": [dict],
    "imagePullSecrets": [dict],
    "securityContext": dict,
    "terminationGracePeriodSeconds": int,
}
_JOB = {
    "metadata": _METADATA,
    "spec": {
        "nprocPerNode": _ATOM,
        "replicaSpecs": [{"replicas": _ATOM, "template": {"metadata": _METADATA, "spec": _POD}}],
        "runPolicy": {"cleanPodPolicy": _ATOM, "faultDeadlineSeconds": _ATOM},
    },
}
_REQUIRED = {"spec", "replicaSpecs", "template", "containers", "name", "seconds"}
# Anywhere but in their places above, these keys are a sign of lost indentation.
_MISPLACEABLE = {
    *("annotations", "nprocPerNode", "replicaSpecs", "replicas", "template", "runPolicy", "cleanPodPolicy"),
    *("faultDeadlineSeconds", "containers", "terminationGracePeriodSeconds"),
    *("command", "args", "env", "limits", "requests"),
}
_NAMES = {dict: "a mapping", list: "a list", str: "a string", int: "a whole number", _ATOM: "a single value"}
_HINT = "check the indentation"


def shape_problems(value: Any, shape: Any = _JOB, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Yields the path of each field that does not fit `shape`, with a message."""
    expected: Any = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, expected):
        hint = "put it in quotes" if expected in (str, _ATOM) else _HINT
        yield path, f"{path_text(path)} must be {_NAMES[expected]}; {hint}"
    elif isinstance(shape, list):
        for index, item in enumerate(value):
            yield from shape_problems(item, shape[0], (*path, index))
    elif isinstance(shape, dict):
        for key in value:
            if key not in shape and (key in _MISPLACEABLE or key.startswith(PREFIX)):
                yield (*path, key), f"{path_text((key,))} does not belong in {_owner(path)}; {_HINT}"
        for key, inner in shape.items():
            if key in _REQUIRED and value.get(key) in (None, []):
                yield (*path, key), f"{_owner(path)} has no {key}; {_HINT}"
            elif value.get(key) is not None:
                yield from shape_problems(value[key], inner, (*path, key))


def _owner(path: Path) -> str:
    return path_text(path) or "the job's top level"
