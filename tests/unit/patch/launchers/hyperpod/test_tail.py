import io

import pytest

from hyperpod_graceful_patch.launchers.hyperpod import tail


class Worker:
    """Stands in for the event that ends a tail: it writes one piece at each wait, and exits with the last."""

    def __init__(self, path, pieces):
        self.path, self.pieces = path, list(pieces)

    def is_set(self):
        return not self.pieces

    def wait(self, _seconds):
        if self.pieces:
            with open(self.path, "ab") as file:
                file.write(self.pieces.pop(0))
        return self.is_set()


def tee(path, pieces, keep=None):
    stream = io.StringIO()
    tail.copy(tail.follow(path, Worker(path, pieces), 0), stream, "[0]:", keep)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("pieces", "output"),
    [
        ([], ""),
        ([b"only\n"], "[0]:only\n"),
        ([b"one\n", b"", b"last\n"], "[0]:one\n[0]:last\n"),
        ([b"one\nli", b"ne 2\n"], "[0]:one\n[0]:line 2\n"),
        ([b"li", b"ne\n"], "[0]:line\n"),
        ([b"loading", b"", b" done\n"], "[0]:loading[0]: done\n"),
        ([b".", b".", b".", b".\n"], "[0]:..[0]:..\n"),
        ([b"one\nno end"], "[0]:one\n[0]:no end"),
        ([b"1%\r2%\r\n\n"], "[0]:1%\n[0]:2%\n[0]:\n"),
        ([b"a\xff\x0cb\n"], "[0]:a\ufffd\x0cb\n"),
        pytest.param([b"x" * 200_000 + b"\n"], "[0]:" + "x" * 200_000 + "\n", id="long"),
    ],
)
def test_every_line_is_passed_on_whole_unless_its_end_is_late(tmp_path, pieces, output):
    assert tee(tmp_path / "log", pieces) == output


def test_torchs_line_filter_is_kept(tmp_path):
    assert (
        tee(tmp_path / "log", [b"loss 1\nnoise\n", b"noise\n"], lambda line: "loss" in line) == "[0]:loss 1\n"
    )
