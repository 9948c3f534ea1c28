"""The files that each release made, and how today's output is compared with them."""

import json

import pytest
import yaml

from tools import released
from tools.toolchain import ROOT


class Release:
    def __init__(self, version):
        self.version, self.files = version, ROOT / f"tests/compat/v{version}"

    def __str__(self):
        return self.version

    def text(self, name):
        return (self.files / name).read_text()

    def data(self, name):
        return json.loads(self.text(name))

    def documents(self, name):
        return list(yaml.safe_load_all(self.text(name)))

    def require_history(self):
        if not released.available(self.version):
            pytest.skip(f"release {self.version} is not in this copy's git history")


RELEASES = {version: Release(version) for version in released.COMMITS}


def each_release_with(name):
    """Runs the test for every release that made this file."""
    found = [release for release in RELEASES.values() if (release.files / name).exists()]
    assert found, name
    return pytest.mark.parametrize("release", found, ids=str)


def assert_keeps(today, then, where=""):
    """Today's value has all that the release's had. Mappings may gain keys, and lists items."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in today, f"{where}.{key} is gone"
            assert_keeps(today[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        for index, value in enumerate(then):
            assert any(_keeps(item, value) for item in today), f"{where}[{index}] is gone: {value} in {today}"
    else:
        assert today == then, f"{where} was {then!r}, and is {today!r}"


def _keeps(today, then):
    try:
        assert_keeps(today, then)
    except (AssertionError, TypeError):
        return False
    return True
