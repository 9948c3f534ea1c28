"""A manifest's text with some of its jobs replaced."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hyperpod_graceful.cli.manifests.edits import Edit, edits
from hyperpod_graceful.cli.manifests.manifest import Job, Manifest
from hyperpod_graceful.cli.manifests.source import Source
from hyperpod_graceful.cli.manifests.tree import Node, parse
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.fields import Path

Change = tuple[Job, Path, object]  # the new value at a path within a job


def rewrite(manifest: Manifest, changes: Sequence[Change]) -> str:
    source = manifest.source
    values: dict[Node, Any] = {}
    for job, path, value in changes:
        values[job.document] = _with(values.get(job.document, job.document.value), (*job.path, *path), value)
    if manifest.is_json:
        return _apply(source.text, [_json_edit(source, node, value) for node, value in values.items()])

    text = _apply(
        source.text, [edit for node, value in values.items() for edit in edits(source.text, node, value)]
    )
    # YAML has many corners, and a job that silently means something else is worse than none.
    if values and _read_back(replace(source, text=text)) != [
        values.get(n, n.value) for n in manifest.documents
    ]:
        cause = (
            "this job's YAML layout cannot be edited in place; convert the file to JSON or plain block style"
        )
        raise source.error(manifest.line(changes[0][0], ()), cause)
    return text


def _with(owner: Any, path: Path, value: object) -> Any:
    """Copies along the path, because an alias may share any part of it."""
    if not path:
        return value
    copy = owner.copy()
    copy[path[0]] = _with(owner[path[0]], path[1:], value)
    return copy


def _json_edit(source: Source, node: Node, value: object) -> Edit:
    old = source.text[node.start : node.end]
    indentation = re.search(r"\n([ \t]*)", old)
    text = json.dumps(value, indent=indentation[1] if indentation else None, ensure_ascii=old.isascii())
    return Edit(node.start, node.end, text)


def _apply(text: str, changes: list[Edit]) -> str:
    parts, done = [], 0
    for edit in changes:
        parts += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join(parts) + text[done:]


def _read_back(source: Source) -> list[object] | None:
    try:
        return [node.value for node in parse(source, 0, len(source.text))]
    except InputError:
        return None
