"""The check of a library's names, and that the lists hold each private name that the source uses."""

import ast
import re
import sys
import types
from pathlib import Path

import pytest

from hyperpod_graceful_patch import rank
from hyperpod_graceful_patch.rank.errors import Unsupported
from hyperpod_graceful_patch.rank.frameworks.internals import Internals

RANK = Path(rank.__file__).parent


class Trainer:
    def __init__(self):
        self._set_at_first = self._called()

    def _method(self):
        self._set_later = 1


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    module.__version__, module.Trainer = "4.50.1", Trainer
    monkeypatch.setitem(sys.modules, "library", module)
    return module


@pytest.mark.parametrize("version", ["4.45.2", "6.0.0.dev0", "main"])
def test_an_unknown_version_is_refused(library, version):
    internals = Internals("library", {}, oldest=(4, 46), newest_major=5)
    for library.__version__ in ("4.46.0", "5.99.0rc1"):
        internals.verify()
    library.__version__ = version
    with pytest.raises(Unsupported, match=f"version {version} is not among 4.46 to 5.x"):
        internals.verify()


def test_what_is_missing_is_named(library):
    names = {
        "library:Trainer": "_method self._set_at_first self._set_later _called self._never_set",
        "library": "rotate|Trainer._method rotate|Trainer._rotate",
        "library:Gone": "_method",
        "library.gone": "function",
    }
    assert list(Internals("library", names).missing()) == [
        *("Trainer._called", "Trainer._never_set", "library.rotate|Trainer._rotate"),
        *("library:Gone", "library.gone"),
    ]
    with pytest.raises(Unsupported, match=r"^library 4.50.1 has no Trainer._called$"):
        Internals("library", names).verify()


def test_a_name_is_required_only_from_the_version_that_brought_it(library):
    since = {(4, 50): {"library:Trainer": "_older"}, (4, 50, 2): {"library:Trainer": "_newer"}}
    assert list(Internals("library", {}, since).missing()) == ["Trainer._older"]


# Ours, Python's, torchmetrics' count of updates, and the value of torch's FSDP_FLATTENED.
NO_INTERNALS = {"_loader", "_SteeringStep", "_replace", "_update_count", "_fsdp_flattened"}
NO_INTERNALS |= {"_begin", "_end", "_in_epoch", "_oldest", "_changes"}


def private_names(path):
    """Those that the file reads from another object than `self`, or passes as text."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_each_private_name_that_we_use_is_in_a_list():
    paths = {*RANK.glob("frameworks/**/*.py"), *RANK.glob("checkpoints/**/*.py"), *RANK.glob("rescue/*.py")}
    lists = {path for path in paths if path.name.endswith("internals.py")}
    listed = set(re.findall(r"\w+", "".join(path.read_text() for path in lists)))
    # libraries.py declares the state of classes that a script may not use, and skips what a version lacks.
    used = {name for path in paths - lists if path.name != "libraries.py" for name in private_names(path)}
    private = {name for name in used if re.fullmatch(r"_[A-Za-z]\w*", name)}
    assert len(private) > 80
    assert private - listed == NO_INTERNALS
