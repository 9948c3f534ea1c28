"""The smallest edits to a YAML document's text that give it a new value.

ruamel.yaml's round trip cannot do this: it drops the comments inside a `[...]` of several lines, a common
way to write `command`, and it carries a change under an anchor to every alias.
"""

import re
from typing import Any, NamedTuple

from hyperpod_graceful.manifests import render
from hyperpod_graceful.manifests.tree import MERGE, Node

_BEFORE_DASH = re.compile(r"(?:\s|[&!]\S*|#.*)*")  # a list may start with an anchor, a tag and comments
_GONE = object()


class Edit(NamedTuple):
    start: int
    end: int
    text: str


def edits(text: str, document: Node, value: object) -> list[Edit]:
    """The edits come in the order of the text."""
    editor = _Editor(text)
    editor.change(document, value, document, None)
    return editor.edits


class _Editor:
    def __init__(self, text: str) -> None:
        self.edits: list[Edit] = []
        self._text = text
        self._new_values: dict[Node, Any] = {}  # of the nodes that are still there to be aliased
        self._dash_offset = 0  # how far this file indents a list under its key

    def change(self, node: Node, new: Any, parent: Node, key: Node | None) -> None:
        if node.kind == "mapping" and isinstance(new, dict) and node.value.keys() <= new.keys():
            self._mapping(node, new)
        elif node.kind == "sequence" and isinstance(new, list) and len(node.items) <= len(new):
            if key and not node.flow:
                self._dash_offset = self._column(self._first_dash(node)) - self._column(key.start)
            self._sequence(node, new)
        elif not self._stands_for(node, new):
            self._replace(node, new, parent, key)
            return
        self._new_values[node] = new

    def _stands_for(self, node: Node, new: object) -> bool:
        """An alias may stay only if its anchor is still there, and now has the right value."""
        value = self._new_values.get(node.target, _GONE) if node.target else node.value
        return value is new or value == new

    def _mapping(self, node: Node, new: dict[str, Any]) -> None:
        merged: dict[str, Any] = {}
        for name, (key, value) in node.entries.items():
            self.change(key, key.value, node, None)
            if name == MERGE:
                merged = self._merge(node, new)
            else:
                self.change(value, new[name], node, key)
        missing = [name for name in new if name not in node.entries]
        if added := {name: new[name] for name in missing if name not in merged or merged[name] != new[name]}:
            children = [child for entry in node.entries.values() for child in entry]
            self._append(node, children, added)

    def _merge(self, node: Node, new: dict[str, Any]) -> dict[str, Any]:
        """What `<<` brings in from now on. A key can be overridden, but not taken away."""
        values = []
        for other in node.merged():
            changed = self._new_values.get(other.target) if other.target else None
            values.append(changed if changed and changed.keys() <= new.keys() else other.value)
        key, value = node.entries[MERGE]
        self.change(value, values if value.kind == "sequence" else values[0], node, key)
        return {name: item for mapping in reversed(values) for name, item in mapping.items()}

    def _sequence(self, node: Node, new: list[Any]) -> None:
        added = len(new) - len(node.items)
        if node.items and added and new[added:] == node.value:
            self._prepend(node, new[:added])
            new = new[added:]
        for item, value in zip(node.items, new, strict=False):
            self.change(item, value, node, None)
        if rest := new[len(node.items) :]:
            self._append(node, node.items, rest)

    def _prepend(self, node: Node, values: list[Any]) -> None:
        if node.flow:
            self._insert(node.items[0].start, render.flow(values) + ", ")
        else:
            dash = self._first_dash(node)
            self._insert(dash, self._block(values, self._column(dash)) + "\n" + " " * self._column(dash))

    def _append(self, node: Node, children: list[Node], values: object) -> None:
        if node.flow and children:
            self._insert(children[-1].end, ", " + render.flow(values))
        elif node.flow:
            self._insert(node.end - 1, render.flow(values))
        else:
            column = self._column(self._first_dash(node) if node.items else children[0].start)
            next_line = self._text.index("\n", node.end - 1) + 1  # past a comment on the last line
            self._insert(next_line, " " * column + self._block(values, column) + "\n")

    def _replace(self, node: Node, new: object, parent: Node, key: Node | None) -> None:
        start = self._text.index(":", key.end) + 1 if key and not parent.flow else node.start
        # A `|` scalar includes its last line break, which has to stay.
        end = node.end - 1 if self._text[node.end - 1] == "\n" else node.end
        gap = " " if key and self._text[start - 1] == ":" else ""
        if parent.flow or not (new and isinstance(new, dict | list)):
            text = gap + render.flow([new])
        elif key:
            column = self._column(key.start) + (self._dash_offset if isinstance(new, list) else 2)
            text = "\n" + " " * column + self._block(new, column)
        else:
            text = self._block(new, self._column(start))
        self.edits.append(Edit(start, end, text))

    def _insert(self, offset: int, text: str) -> None:
        self.edits.append(Edit(offset, offset, text))

    def _block(self, value: object, column: int) -> str:
        return render.block(value, column, self._dash_offset)

    def _column(self, offset: int) -> int:
        return offset - self._text.rfind("\n", 0, offset) - 1

    def _first_dash(self, node: Node) -> int:
        before = _BEFORE_DASH.match(self._text, node.start)
        return before.end() if before else node.start
