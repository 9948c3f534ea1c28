"""Tells an array that a file holds from one in memory, so that we neither read nor copy it."""

import functools
from collections.abc import Iterator


class MappedFiles:
    def hold(self, address: int) -> bool:
        """False if this process has written to a private mapping, since the file lacks that change."""
        if not any(address in span for span in self._spans):
            return False
        with open("/proc/self/smaps", "rb") as file:
            next(span for span in _of_files(file) if address in span)
            return next((line.split()[1] for line in file if line.startswith(b"Anonymous:")), b"0") == b"0"

    @functools.cached_property
    def _spans(self) -> list[range]:
        with open("/proc/self/maps", "rb") as file:
            return list(_of_files(file))


def _of_files(lines: Iterator[bytes]) -> Iterator[range]:
    for line in lines:
        if b" /" in line and not line.endswith(b"(deleted)\n"):
            yield range(*(int(each, 16) for each in line.split()[0].split(b"-")))
