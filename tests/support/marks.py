"""Chooses which cases of a parametrised test run on every change."""

import pytest


def long_except(names, *everyday):
    """The names as parameters. All but the everyday ones are left to `make test-long`."""
    assert set(everyday) <= set(names)
    return [pytest.param(name, marks=() if name in everyday else pytest.mark.long) for name in names]
