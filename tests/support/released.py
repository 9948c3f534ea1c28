"""The files that the release made, and how today's output is compared with them."""

import json

import yaml

from tools import released
from tools.toolchain import ROOT

FILES = ROOT / f"tests/compat/v{released.VERSION}"


def text(name):
    return (FILES / name).read_text()


def data(name):
    return json.loads(text(name))


def documents(name):
    return list(yaml.safe_load_all(text(name)))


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
