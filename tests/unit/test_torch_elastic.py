import io
import threading

from hyperpod_graceful_patch.adapters.torch_elastic import _CarefulTail, _YieldingParser


def test_the_agents_option_replaces_torchs_with_its_aliases_and_default():
    parser = _YieldingParser()
    parser.add_argument("--shutdown-timeout", "--shutdown_timeout", default=None)
    parser.add_argument("--shutdown-timeout", default=15, type=int)
    assert parser.parse_args([]).shutdown_timeout == 15
    assert parser.parse_args(["--shutdown-timeout=3"]).shutdown_timeout == 3
    assert "--shutdown_timeout" not in parser.format_help()


def test_a_tail_reads_once_more_after_it_is_told_to_finish():
    finished = threading.Event()
    tail = _CarefulTail(io.StringIO(), finished, 0)
    assert not tail.is_set()
    finished.set()
    assert [tail.is_set(), tail.is_set()] == [False, True]
