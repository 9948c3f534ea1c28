"""Keeps SIGTERM that goes to every process at once, as from systemd or Slurm, from ending a save.

A process cannot tell such a signal from one that is meant for it alone, so it asks the parent. If the parent
is draining the signal is ignored, and otherwise it acts as it would without us.
"""

import functools
import os
import signal
import stat
import subprocess
from types import FrameType
from typing import Any

from .. import console, log

_ANSWER_SECONDS = 5.0


class _Handler:
    """Stands in for the script's handler while a rank is in a training loop."""

    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_for_everyone(has_handler=callable(self.theirs)):
            return
        if callable(self.theirs):
            self.theirs(number, frame)
        elif signal.getsignal(number) is self:  # Otherwise a newer handler is only calling the older one.
            _die()


def shield_rank(is_training: bool) -> None:
    current = signal.getsignal(signal.SIGTERM)
    with log.suppress(ValueError):  # Only the main thread can set a handler.
        if is_training and current not in (signal.SIG_IGN, None) and not isinstance(current, _Handler):
            signal.signal(signal.SIGTERM, _Handler(current))
            _replace_wakeup(-1, _wakeup(os.getpid()))
        elif not is_training and isinstance(current, _Handler):
            signal.signal(signal.SIGTERM, current.theirs)


@functools.cache
def _wakeup(_pid: int) -> int:
    """Python's handler waits for the main thread, which a collective can hold for half an hour.

    So a thread hears of the signal too, through the descriptor that this returns.
    """
    source, wakeup = os.pipe()
    os.set_blocking(wakeup, False)

    def watch() -> None:
        while numbers := os.read(source, 512):
            handler = signal.getsignal(signal.SIGTERM)
            would_die = isinstance(handler, _Handler) and not callable(handler.theirs)
            if signal.SIGTERM in numbers and would_die and not _is_for_everyone(has_handler=False):
                _die()

    def in_child() -> None:
        shield_rank(is_training=False)
        _replace_wakeup(wakeup, -1)

    os.register_at_fork(after_in_child=in_child)
    console.start_thread("watching for SIGTERM", watch)
    return wakeup


def _replace_wakeup(old: int, new: int) -> None:
    if (found := signal.set_wakeup_fd(new, warn_on_full_buffer=False)) != old:
        signal.set_wakeup_fd(found, warn_on_full_buffer=False)  # An event loop of the script's has set it.


def shield_loader_worker() -> None:
    """Its rank ends it with SIGTERM too, and only `sigwaitinfo` tells who has sent the signal."""

    def watch() -> None:
        while True:
            if signal.sigwaitinfo([signal.SIGTERM]).si_pid == os.getppid():
                os._exit(0)  # So does torch's own handler.
            if not _is_for_everyone(has_handler=False):
                _with_sigterm(signal.raise_signal, signal.SIGTERM)

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    console.start_thread("watching for SIGTERM", watch)
    # The programs that a data set starts would inherit the block.
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]))
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_unblocked(*args: Any, **kwargs: Any) -> None:
        _with_sigterm(start, *args, **kwargs)

    subprocess.Popen.__init__ = start_unblocked  # type: ignore[method-assign]


def _with_sigterm(function: Any, /, *args: Any, **kwargs: Any) -> None:
    before = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    try:
        function(*args, **kwargs)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_for_everyone(has_handler: bool) -> bool:
    # A `tee` dies of that signal too. Until the parent reads in its place, a write must not find no reader.
    pipes = [each for each in (1, 2) if stat.S_ISFIFO(os.fstat(each).st_mode)]
    readers = []
    with log.suppress(OSError):
        for each in pipes:
            readers.append(os.open(f"/proc/self/fd/{each}", os.O_RDONLY | os.O_NONBLOCK))
    try:
        from ..protocol.rank_link import GotSigterm, SigtermAnswer
        from .connection import ask

        return ask(GotSigterm(has_handler), SigtermAnswer(), _ANSWER_SECONDS).ignore
    finally:
        for each in readers:
            os.close(each)


def _die() -> None:
    import ctypes  # Python lets only the main thread change a handler.

    ctypes.CDLL(None).signal(signal.SIGTERM, None)
    signal.raise_signal(signal.SIGTERM)
