import pytest

from tests.support.released import RELEASES


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]
