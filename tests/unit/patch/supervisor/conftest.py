import pytest

from tests.support.fake_pod import Pod


@pytest.fixture
def pod(tmp_path):
    made = []

    def make(name="a", **settings):
        made.append(Pod(tmp_path, name, **settings))
        return made[-1]

    yield make
    for each in made:
        each.remove()
