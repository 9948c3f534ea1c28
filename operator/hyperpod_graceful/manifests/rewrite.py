"""A manifest's text with new values at some places in its jobs."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hyperpod_graceful.manifests import render
from hyperpod_graceful.manifests.edits import Edit, edits
from hyperpod_graceful.manifests.manifest import JobEntry, Manifest
from hyperpod_graceful.manifests.tree import Node, parse
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.fields import Path
from hyperpod_graceful_patch.log import suppress

Replacement = tuple[JobEntry, Path, object]  # the new value at a path within a job


def rewrite(manifest: Manifest, replacements: Sequence[Replacement], output: str | None = None) -> str:
    """`output` is "json" or "yaml". In another format than the file's own, only the values are kept."""
    source = manifest.source
    values = {document: document.value for document in manifest.documents}
    for job, path, value in replacements:
        values[job.document] = _with(values[job.document], (*job.path, *path), value)
    if output and output != ("json" if manifest.is_json else "yaml"):
        return _converted([value for value in values.values() if value is not None], output)
    editor = _json_edits if manifest.is_json else edits
    parts, done = [], 0
    for document, value in values.items():
        for edit in editor(source.text, document, value) if value is not document.value else ():
            parts += [source.text[done : edit.start], edit.text]
            done = edit.end
    text = "".join(parts) + source.text[done:]
    if manifest.is_json or not replacements:
        return text
    # The edited text is parsed again, so that an unusual layout can never silently change the job.
    with suppress(InputError):
        if [node.value for node in parse(replace(source, text=text), 0, len(text))] == [*values.values()]:
            return text
    cause = "this job's YAML layout cannot be edited in place; convert the file to JSON or plain block style"
    raise source.error(manifest.line(replacements[0][0], ()), cause)


def _converted(documents: list[Any], output: str) -> str:
    if output == "yaml":
        return "---\n".join(render.block(document, column=0, dash_offset=0) + "\n" for document in documents)
    whole = documents[0] if len(documents) == 1 else {"apiVersion": "v1", "kind": "List", "items": documents}
    return json.dumps(whole, indent=2) + "\n"


def _with(owner: Any, path: Path, value: object) -> Any:
    """Copies each collection along the path, because an alias may share any of them."""
    if not path:
        return value
    copy = owner.copy()
    copy[path[0]] = _with(owner[path[0]], path[1:], value)
    return copy


def _json_edits(text: str, document: Node, value: object) -> list[Edit]:
    """JSON has no comments to keep, so the whole document is written again with its own indentation."""
    old = text[document.start : document.end]
    indentation = re.search(r"\n([ \t]*)", old)
    new = json.dumps(value, indent=indentation[1] if indentation else None, ensure_ascii=old.isascii())
    return [Edit(document.start, document.end, new)]
