"""The volume on which checkpoints are tested refuses what Mountpoint for S3 refuses."""

import contextlib
import errno
import os
import shutil

import pytest

from tests.support.object_store import object_store


@contextlib.contextmanager
def refused(number):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno == number


def test_a_file_is_written_once_and_in_order_and_then_stays_as_it_is():
    with object_store() as volume:
        file = volume / "folder/file"
        file.parent.mkdir()
        with file.open("wb", buffering=0) as writing:
            writing.write(b"first")
            with refused(errno.EINVAL):
                os.pwrite(writing.fileno(), b"F", 0)
            with refused(errno.EPERM):
                file.read_text()
        for change in (file.unlink, lambda: file.open("a"), lambda: file.write_text("second")):
            with refused(errno.EPERM):
                change()
        for path in (file, file.parent):
            with refused(errno.ENOSYS):
                path.rename(volume / "other")
        assert file.read_text() == "first"
    assert not volume.exists()


def test_overwriting_and_deleting_are_opt_in_and_give_room_back():
    with object_store(allow_overwrite=True, allow_delete=True, capacity=10) as volume:
        (volume / "a").write_text("first")
        (volume / "a").write_text("second")
        with refused(errno.EPERM):
            (volume / "a").open("a")
        with refused(errno.ENOSPC):
            (volume / "b").write_text("too long")
        assert {path.name: path.read_text() for path in volume.iterdir()} == {"a": "second", "b": "too "}
        (volume / "a").unlink()
        assert shutil.disk_usage(volume).free == 6
