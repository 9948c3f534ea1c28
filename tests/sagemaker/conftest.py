import pytest

from tests.sagemaker.account import Account


@pytest.fixture
def account(tmp_path):
    return Account(tmp_path)
