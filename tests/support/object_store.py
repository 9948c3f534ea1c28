"""Mounts a real FUSE volume that has the rules of Mountpoint for S3."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tools import toolchain
from tools.waiting import until

_SERVER = Path(__file__).with_name("object_store_server.py")


@contextlib.contextmanager
def object_store(*, allow_overwrite=False, allow_delete=False, capacity=None):
    """Gives the volume's path. Once its files hold `capacity` bytes, writes fail with ENOSPC."""
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        _unavailable("this user cannot open /dev/fuse")
    rules = {"allow_overwrite": allow_overwrite, "allow_delete": allow_delete, "capacity": capacity}
    environ = {**os.environ, "FUSE_LIBRARY_PATH": str(toolchain.prefix("fuse") / "lib/libfuse3.so")}
    with tempfile.TemporaryDirectory() as name:
        # Nested, or a resume would take another test's volume for an earlier start of the same run.
        bucket, volume, log = Path(name, "bucket"), Path(name, "a/b/volume"), Path(name, "log")
        bucket.mkdir()
        volume.mkdir(parents=True)
        command = [sys.executable, _SERVER, bucket, volume, json.dumps(rules)]
        with (
            log.open("w") as errors,
            subprocess.Popen(command, env=environ, stdin=subprocess.PIPE, stderr=errors) as server,
        ):
            until(lambda: volume.is_mount() or server.poll() is not None, "the mount")
            if not volume.is_mount():
                _unavailable(log.read_text())
            yield volume


def _unavailable(why):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no FUSE volume can be mounted: {why}")
