import pytest
import yaml
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from hyperpod_graceful.manifests.manifest import JobEntry, Manifest
from hyperpod_graceful.manifests.rewrite import rewrite
from hyperpod_graceful.manifests.source import Source
from hyperpod_graceful.manifests.tree import parse
from hyperpod_graceful.model.errors import InputError


def rewritten(text, value):
    source = Source("f", text)
    (document,) = parse(source, 0, len(text))
    job = JobEntry(HYPERPOD, document.value, document, ())
    return rewrite(Manifest(source, [document], [job], is_json=False), [(job, (), value)])


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ("a: 1 # one\n# end\n", {"a": 1, "b": "on"}, 'a: 1 # one\nb: "on"\n# end\n'),
        ("a:   # none\nb: 1\n", {"a": {"c": 1}, "b": 1}, "a:\n  c: 1   # none\nb: 1\n"),
        ("a: |+\n  x\n\n", {"a": "x\n\n", "b": "0644"}, 'a: |+\n  x\n\nb: "0644"\n'),
        ("a: |\n  x\nb: 1\n", {"a": "y", "b": 1}, 'a: "y"\nb: 1\n'),
        ("a: ['x', ]\n", {"a": ["w", "x"]}, "a: [\"w\", 'x', ]\n"),
        ("a: [\n  x,  # why\n  y,\n]\n", {"a": ["w", "x", True]}, 'a: [\n  "w", x,  # why\n  y,\n]\n'),
        ("a:\n  -   x\n", {"a": ["x", "z"], "b": ["c"]}, "a:\n  -   x\n  - z\nb:\n  - c\n"),
        ("a: &a [x]\nb: *a\n", {"a": ["x", 1], "b": ["x", 1]}, "a: &a [x, 1]\nb: *a\n"),
        ("a: &a [x]\nb: *a\n", {"a": ["x", 1], "b": ["x"]}, "a: &a [x, 1]\nb:\n- x\n"),
        ("a: &a {}\nb: {<<: *a}\n", {"a": {"k": 1}, "b": {}}, 'a: &a {"k": 1}\nb: {<<: {}}\n'),
    ],
)
def test_only_what_must_change_changes(before, value, after):
    assert rewritten(before, value) == after


def test_a_layout_that_cannot_be_edited_is_refused_and_not_garbled():
    with pytest.raises(InputError, match="cannot be edited in place"):
        rewritten("? a\n: 1\n", {"a": 1, "b": 2})


KEYS = st.sampled_from("abcd")
VALUES = st.recursive(
    st.sampled_from(
        [None, 7, "x", "on", "0644", "1:30", "", "a: b", "- a", "two\nlines\n", "ü #", "<<", "="]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


def changed(value, data):
    if data.draw(st.integers(0, 7)) == 7:
        return data.draw(VALUES)
    if isinstance(value, dict):
        added = data.draw(st.dictionaries(KEYS, VALUES, max_size=1))
        return {key: changed(item, data) for key, item in value.items()} | added
    if isinstance(value, list):
        added, kept = data.draw(st.lists(VALUES, max_size=1)), [changed(item, data) for item in value]
        return added + kept if data.draw(st.booleans()) else kept + added
    return value


@seed(1)
@settings(max_examples=200, deadline=None, database=None)
@given(VALUES, VALUES, st.sampled_from([False, True, None]), st.sampled_from([2, 4]), st.data())
def test_another_parser_reads_the_new_value_whatever_the_layout(shared, other, flow, indent, data):
    old = {"first": shared, "other": other, "again": [shared, {"a": shared}]}
    text = yaml.safe_dump(old, default_flow_style=flow, indent=indent, sort_keys=False)
    new = {key: changed(value, data) for key, value in old.items()}
    assert yaml.safe_load(rewritten(text, new)) == new
