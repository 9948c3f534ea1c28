"""Holds the main thread of a Python that stands between the launcher and the ranks, during a drain.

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
_COPY_SECONDS = 2  # for the ranks' last lines, if the script does not come to its wait before


def hold(number: int, frame: FrameType | None) -> None:
    theirs = _signal.getsignal(_signal.SIGTERM)
    is_parked = is_released = False

    def release(number: int, frame: FrameType | None) -> None:
        """The supervisor sends SIGTERM when the ranks have exited."""
        nonlocal is_released
        is_released = True
        if is_parked:
            end(number, frame)
        _signal.signal(_signal.SIGALRM, end)
        _signal.alarm(_COPY_SECONDS)

    def end(_number: int, frame: FrameType | None) -> None:
        _signal.alarm(0)
        try:
            if callable(theirs):
                theirs(_signal.SIGTERM, frame)
        finally:  # A launcher's handler raises, and its traceback would read as a failure.
            _exit()

    def resume(_number: int, _frame: FrameType | None) -> None:
        """The ranks have reached their last step after all."""
        handlers = dict(before)
        before.clear()
        sys.setprofile(None)
        for each, handler in handlers.items():
            _signal.signal(each, _signal.SIG_DFL if handler is None else handler)

    def park() -> None:
        nonlocal is_parked
        is_parked = True
        if is_released:
            end(_signal.SIGTERM, sys._getframe())
        while before:
            time.sleep(0.1)  # It is short, because a signal that lands on another thread does not end it.

    def park_at_wait(_frame: FrameType, event: str, function: object) -> None:
        is_os_function = event == "c_call" and getattr(function, "__module__", None) == "posix"
        if is_os_function and getattr(function, "__name__", None) in _WAITS:
            park()

    # Ignoring HOLD_SIGNAL tells the supervisor that we are held, so it comes last.
    ours = {
        _signal.SIGTERM: release,
        variables.HOLD_AT_WAIT_SIGNAL: resume,
        variables.HOLD_SIGNAL: _signal.SIG_IGN,
    }
    before = {each: _signal.getsignal(each) for each in ours}
    for each, handler in ours.items():
        _signal.signal(each, handler)
    if number == variables.HOLD_SIGNAL or (frame and "waitpid" in frame.f_code.co_names):
        park()
    else:
        sys.setprofile(park_at_wait)  # This process copies a rank's output, which must keep flowing.


def _exit() -> None:
    try:
        if len(sys._current_frames()) > 1:
            time.sleep(_LOG_SECONDS)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(128 + _signal.SIGTERM)
