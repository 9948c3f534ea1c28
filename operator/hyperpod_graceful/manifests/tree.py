"""Values together with their places in the text.

Built from ruamel's events, because its own nodes forget where an alias stood.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ruamel.yaml import events

from hyperpod_graceful.manifests.scalars import unquoted_value
from hyperpod_graceful.manifests.source import MAX_BYTES, Source
from hyperpod_graceful.manifests.syntax import explain, yaml_events
from hyperpod_graceful.model.fields import Path
from hyperpod_graceful.model.values import quoted

MERGE = "<<"

_DEEPEST = 100
_LARGEST = 2 * MAX_BYTES  # with aliases written out; a few lines of them can stand for gigabytes


@dataclass(eq=False)
class Node:
    kind: Literal["scalar", "mapping", "sequence", "alias"]
    start: int
    end: int
    value: Any = None  # plain data; an alias shares its target's
    flow: bool = False  # in brackets
    items: list["Node"] = field(default_factory=list)
    entries: dict[str, tuple["Node", "Node"]] = field(default_factory=dict)  # each key's node and value's
    target: "Node | None" = None  # of an alias
    size: int = 1  # in characters, roughly, with aliases written out
    height: int = 0

    def merged(self) -> list["Node"]:
        """The mappings that `<<` brings in. The first to have a key decides it."""
        if MERGE not in self.entries:
            return []
        node = self.entries[MERGE][1]
        return node.items if node.kind == "sequence" else [node]

    def offset_of(self, path: Path) -> int:
        """Where the path ends, through aliases and merges, or else the last place that it reaches."""
        if self.target and path:
            return self.target.offset_of(path)
        step = path[0] if path else None
        if isinstance(step, int) and step < len(self.items):
            return self.items[step].offset_of(path[1:])
        if isinstance(step, str) and step in self.entries:
            key, value = self.entries[step]
            return value.offset_of(path[1:]) if path[1:] else key.start
        return next((node.offset_of(path) for node in self.merged() if step in node.value), self.start)


def parse(source: Source, start: int, end: int) -> list[Node]:
    """The documents in that part of the text."""
    stream = yaml_events(source, start, end)
    roots = (event for event in stream if isinstance(event, events.NodeEvent))
    return [_DocumentBuilder(source, start, stream).node(root, 0) for root in roots]


class _DocumentBuilder:
    def __init__(self, source: Source, start: int, stream: Iterator[Any]) -> None:
        self._source, self._base, self._events = source, start, stream
        self._anchors: dict[str, Node] = {}

    def node(self, event: Any, depth: int) -> Node:
        node = Node("scalar", self._base + event.start_mark.index, self._base + event.end_mark.index)
        if isinstance(event, events.AliasEvent):
            self._alias(node, event.anchor)
        elif isinstance(event, events.ScalarEvent):
            plain = not event.style and not str(event.tag).endswith((":str", "!"))
            node.value = unquoted_value(event.value) if plain else event.value
            node.size += len(event.value)
        elif depth < _DEEPEST:
            self._collection(node, event, depth)
        if depth + node.height >= _DEEPEST:
            raise explain(self._source, node.start, f"this is nested more than {_DEEPEST} levels deep")
        if node.size > _LARGEST:
            raise explain(self._source, node.start, "its aliases make this too large for Kubernetes")
        if event.anchor and node.kind != "alias":
            self._anchors[event.anchor] = node
        return node

    def _alias(self, node: Node, anchor: str) -> None:
        if anchor not in self._anchors:
            cause = f"the alias {quoted('*' + anchor)} has no complete anchor before it in its document"
            raise explain(self._source, node.start, cause)
        node.kind = "alias"
        target = node.target = self._anchors[anchor]
        node.value, node.size, node.height = target.value, target.size, target.height

    def _collection(self, node: Node, opening: Any, depth: int) -> None:
        children = []
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            children.append(self.node(event, depth + 1))
        node.size += sum(child.size for child in children)
        node.height = 1 + max((child.height for child in children), default=0)
        if isinstance(opening, events.SequenceStartEvent):
            node.kind, node.items, node.value = "sequence", children, [child.value for child in children]
        else:
            self._mapping(node, children)
        node.flow = bool(opening.flow_style)
        node.end = self._base + event.end_mark.index if node.flow else children[-1].end

    def _mapping(self, node: Node, children: list[Node]) -> None:
        text = self._source.text
        for key, value in zip(children[::2], children[1::2], strict=True):
            if isinstance(key.value, dict | list):
                raise explain(self._source, key.start, "a key must be a string")
            name = key.value if isinstance(key.value, str) else text[key.start : key.end]
            if name in node.entries:
                first = self._source.line_at(node.entries[name][0].start)
                cause = f"{quoted(name)} is already set on line {first}; is indentation or a --- missing?"
                raise explain(self._source, key.start, cause)
            if value.start == value.end:  # ruamel puts a value that is left out at the next token
                value.start = value.end = text.find(":", key.end, value.end) + 1 or key.end
            node.entries[name] = key, value
        node.kind = "mapping"
        node.value = {name: value.value for name, (_, value) in node.entries.items() if name != MERGE}
        for other in node.merged():
            if not isinstance(other.value, dict):
                raise explain(self._source, other.start, "<< merges only mappings")
            for name, merged in other.value.items():
                node.value.setdefault(name, merged)
