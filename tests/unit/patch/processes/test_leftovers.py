"""Whether what a worker has left is working, on a clock that only the waiting moves."""

import signal
import subprocess
import types

import pytest

from hyperpod_graceful_patch.processes import leftovers, proc
from hyperpod_graceful_patch.processes.proc import Usage


class Leftover:
    """A process that uses so much each second, until it is signalled."""

    name, pid = "sh", 0

    def __init__(self, clock, rates):
        self._clock, self._rates, self.signals = clock, rates, []
        self.send = self.signals.append

    def usage(self):
        return Usage(*(rate * self._clock.now for rate in self._rates))


@pytest.mark.parametrize(
    ("each_second", "works"),
    [
        pytest.param((0.001, 0.003, 0, 12_000, 30), False, id="a loop that echoes"),
        pytest.param((0.001, 0.1, 0, 80_000, 2000), False, id="a loop of nvidia-smi"),
        pytest.param((0.001, 0.01, 0, 1_000_000, 0), True, id="a loop of small uploads"),
        pytest.param((0.001, 0.01, 0, 0, 50_000), True, id="a loop of small copies"),
        pytest.param((0.001, 0, 50_000, 0, 0), True, id="a slow upload"),
        pytest.param((0.1, 0, 0, 0, 0), True, id="a conversion"),
    ],
)
def test_only_what_works_is_waited_for_beyond_the_quiet_period(monkeypatch, each_second, works):
    clock = types.SimpleNamespace(now=0.0)
    clock.monotonic, clock.sleep = (
        lambda: clock.now,
        lambda seconds: setattr(clock, "now", clock.now + seconds),
    )
    monkeypatch.setattr(leftovers, "time", clock)
    left = Leftover(clock, each_second)
    leftovers.wait(lambda: [] if left.signals else [left], lambda: 60)
    assert (round(clock.now), left.signals) == ((60, []) if works else (10, [signal.SIGTERM]))


def test_what_a_shells_finished_commands_have_read_is_not_its_own():
    script = "head -c 1000000 /dev/zero >/dev/null; echo; read _"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        usage = proc.find(shell.pid).usage()
    assert usage.bytes_read < 100_000
    assert min(usage.childrens_bytes_read, usage.all_bytes_written) >= 1_000_000
