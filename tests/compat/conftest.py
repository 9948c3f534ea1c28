import pytest

from tests.support.released import RELEASES


@pytest.fixture(params=[name for name, each in RELEASES.items() if (each.files / "flags.json").exists()])
def release(request):
    return RELEASES[request.param]
