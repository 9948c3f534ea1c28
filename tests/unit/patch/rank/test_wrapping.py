import pytest

from hyperpod_graceful_patch.rank import wrapping


@pytest.mark.parametrize("version", ["4.45.2", "6.0.0.dev0", "main"])
def test_an_unknown_version_is_refused(version):
    wrapping.require_version("4.46.0", (4, 46), 5)
    wrapping.require_version("5.99.0rc1", (4, 46), 5)
    with pytest.raises(wrapping.Unsupported, match=f"version {version} is not among 4.46 to 5.x"):
        wrapping.require_version(version, (4, 46), 5)
