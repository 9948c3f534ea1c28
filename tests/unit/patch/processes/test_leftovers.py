"""Whether what a worker has left is working, judged on real processes."""

import os
import signal
import subprocess
import time

import pytest

from hyperpod_graceful_patch.processes import leftovers, proc

UPLOAD = "while sleep 0.05; do head -c 200000 /dev/zero >/dev/null; done"


@pytest.mark.parametrize(
    ("script", "works"),
    [
        # At this pace the loop's commands read more in the short quiet period than work does.
        ("while sleep 0.002; do echo alive; done", False),
        (UPLOAD, True),
        ("while :; do :; done", True),
    ],
)
def test_a_loop_of_short_commands_is_work_only_if_it_moves_data(monkeypatch, script, works):
    monkeypatch.setattr(leftovers, "QUIET_SECONDS", 2.0 if works else 0.5)
    monkeypatch.setattr(leftovers, "_SHORT_COMMAND_SECONDS", 0.1)
    monkeypatch.setattr(leftovers, "_WORK_CPU_SECONDS", 0.05 if works else 0.2)
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.DEVNULL, start_new_session=True) as shell:
        deadline = time.monotonic() + (3.5 if works else 10)
        leftovers.wait(
            lambda: [each for each in proc.everything() if each.session == shell.pid], lambda: deadline
        )
        if (code := shell.poll()) is None:
            os.killpg(shell.pid, signal.SIGKILL)
    assert code == (None if works else -signal.SIGTERM)
