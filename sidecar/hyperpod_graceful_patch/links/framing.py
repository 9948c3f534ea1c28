"""The framing of every link: one message a line. `codec.encode_line` makes the lines."""

from collections.abc import Callable, Iterator

READ_SIZE = 65536
_LONGEST_LINE = 256 * 1024


class LineReader:
    """Cuts a stream into lines, wherever its pieces happen to end."""

    def __init__(self, longest: int = _LONGEST_LINE) -> None:
        self._longest, self._rest = longest, b""

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the lines that are now complete. Raises ValueError for one that is too long."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        if max(map(len, [*lines, self._rest])) > self._longest:
            raise ValueError(f"a line is longer than {self._longest} bytes")
        return lines


def read_lines(read: Callable[[int], bytes], longest: int = _LONGEST_LINE) -> Iterator[bytes]:
    """The lines of a blocking stream, such as a socket with its `recv`."""
    reader = LineReader(longest)
    while data := read(READ_SIZE):
        yield from reader.feed(data)
