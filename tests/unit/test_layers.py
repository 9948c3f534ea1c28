import ast
import sys

import pytest

from tools.toolchain import ROOT

PATCH = ROOT / "sidecar/hyperpod_graceful_patch"


@pytest.mark.parametrize("path", sorted(PATCH.rglob("*.py")), ids=lambda path: path.name)
def test_the_patch_needs_only_the_standard_library_of_python_3_10(path):
    oldest = (3, 6) if path.name == "sitecustomize.py" else (3, 10)
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=oldest)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    assert {name.split(".")[0] for name in imported} <= sys.stdlib_module_names


def test_the_operator_folder_does_not_shadow_pythons_module():
    assert not (ROOT / "operator/__init__.py").exists()
