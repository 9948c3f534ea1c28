import io

import pytest

from hyperpod_graceful_patch.links.framing import LineReader, read_lines


def test_lines_come_whole_wherever_the_stream_is_cut_and_an_unfinished_one_never_does():
    for size in range(1, 12):
        stream = io.BytesIO(b"one\ntwo\nthr")
        assert list(read_lines(lambda _, stream=stream, size=size: stream.read(size))) == [b"one", b"two"]


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_a_line_that_is_too_long_is_refused_with_or_without_its_end(end):
    reader = LineReader(longest=4)
    assert reader.feed(b"1234\n123") == [b"1234"]
    with pytest.raises(ValueError, match="longer than 4 bytes"):
        reader.feed(b"45" + end)
