"""Holds the main thread of a Python that stands between the host and the ranks, during a drain.

Held, a launcher cannot kill the other ranks when the first one exits, and a script cannot go on to its
next command. SIGSTOP would also stop its other threads, which serve torch's store and copy the logs.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys
import time
from types import FrameType

from .. import variables

_WAITS = {"waitpid", "waitid", "wait", "wait3", "wait4", "system"}
_LOG_SECONDS = 0.3  # torchrun's threads read the ranks' logs ten times a second.


def hold(number: int, frame: FrameType | None) -> None:
    theirs = _signal.getsignal(_signal.SIGTERM)

    def end(number: int, frame: FrameType | None) -> None:
        """The supervisor sends SIGTERM when the ranks have exited."""
        try:
            if callable(theirs):
                theirs(number, frame)
        finally:  # A launcher's handler raises, and its traceback would read as a failure.
            _exit()

    _signal.signal(_signal.SIGTERM, end)
    _signal.signal(variables.HOLD_SIGNAL, _signal.SIG_IGN)  # This tells the supervisor that we are held.
    if number == variables.HOLD_SIGNAL or (frame and "waitpid" in frame.f_code.co_names):
        _park()
    sys.setprofile(_park_at_wait)  # This process copies a rank's output, which must keep flowing


def _park_at_wait(_frame: FrameType, event: str, function: object) -> None:
    is_os_function = event == "c_call" and getattr(function, "__module__", None) == "posix"
    if is_os_function and getattr(function, "__name__", None) in _WAITS:
        _park()


def _park() -> None:
    while True:
        time.sleep(0.1)  # The sleep is short, because a signal that lands on another thread does not end it.


def _exit() -> None:
    try:
        if len(sys._current_frames()) > 1:
            time.sleep(_LOG_SECONDS)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(128 + _signal.SIGTERM)
