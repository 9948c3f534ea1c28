"""Serves a folder with the rules of Mountpoint for S3, until its input ends.

Usage: object_store_server.py BUCKET VOLUME RULES_AS_JSON

Unlike Mountpoint it keeps empty folders, and keeps what was written of a file whose writer died.
Whatever has no method here, such as rename and links, gives ENOSYS.
"""

import errno
import json
import os
import signal
import stat
import sys
import threading
from pathlib import Path

import mfusepy


def refuse(number):
    raise mfusepy.FuseOSError(number)


class Bucket(mfusepy.Operations):
    use_ns = True

    def __init__(self, folder, allow_overwrite, allow_delete, capacity):
        self._folder, self._capacity = folder, capacity
        self._allow_overwrite, self._allow_delete = allow_overwrite, allow_delete
        self._uploads = {}  # the path of each file handle that may still be written

    def getattr(self, path, fh=None):
        found = os.stat(self._folder + path)
        times = dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), found.st_mtime_ns)
        mode = stat.S_IFDIR | 0o755 if stat.S_ISDIR(found.st_mode) else stat.S_IFREG | 0o644
        owner = {"st_uid": found.st_uid, "st_gid": found.st_gid}
        return {"st_mode": mode, "st_nlink": 1, "st_size": found.st_size, **owner, **times}

    def statfs(self, path):
        total = 2**50 if self._capacity is None else self._capacity
        free = total - self._used()
        sizes = {"f_bsize": 1, "f_frsize": 1, "f_namemax": 255}
        return {"f_blocks": total, "f_bfree": free, "f_bavail": free, **sizes}

    def readdir(self, path, fh):
        return [".", "..", *sorted(os.listdir(self._folder + path))]

    def mkdir(self, path, mode):
        os.mkdir(self._folder + path)

    def rmdir(self, path):
        os.rmdir(self._folder + path)

    def create(self, path, mode, flags):
        return self._upload(path)

    def open(self, path, flags):
        if path in self._uploads.values():
            refuse(errno.EPERM)
        if flags & os.O_TRUNC and self._allow_overwrite:
            return self._upload(path)
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            refuse(errno.EPERM)
        return os.open(self._folder + path, os.O_RDONLY)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        if fh not in self._uploads:
            refuse(errno.EBADF)
        if offset != os.fstat(fh).st_size:
            refuse(errno.EINVAL)
        if self._capacity is not None:
            data = data[: self._capacity - self._used()] or refuse(errno.ENOSPC)
        return os.write(fh, data)

    def flush(self, path, fh):
        # A shell closes one copy of a redirected file before anything is written to the other.
        if os.fstat(fh).st_size:
            self._uploads.pop(fh, None)

    def fsync(self, path, datasync, fh):
        self._uploads.pop(fh, None)

    def release(self, path, fh):
        self._uploads.pop(fh, None)
        os.close(fh)

    def unlink(self, path):
        if not self._allow_delete or path in self._uploads.values():
            refuse(errno.EPERM)
        os.unlink(self._folder + path)

    def _change_metadata(self, path, *_):
        """Has no effect on a file that is being written, and is refused on any other."""
        if path not in self._uploads.values():
            refuse(errno.EPERM)

    chmod = chown = utimens = truncate = _change_metadata

    def _upload(self, path):
        handle = os.open(self._folder + path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self._uploads[handle] = path
        return handle

    def _used(self):
        return sum(path.stat().st_size for path in Path(self._folder).rglob("*") if path.is_file())


def unmount_when_input_ends():
    sys.stdin.read()
    signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)


threading.Thread(target=unmount_when_input_ends, daemon=True).start()
# Without hard_remove, libfuse deletes an open file by renaming it.
options = {"foreground": True, "nothreads": True, "hard_remove": True, "attr_timeout": 0, "entry_timeout": 0}
mfusepy.FUSE(Bucket(sys.argv[1], **json.loads(sys.argv[3])), sys.argv[2], **options)
