"""Stops the training thread wherever it is, and keeps a watchdog from ending the process before the save."""

import _thread
import contextlib
import ctypes
import re
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from ... import console, log, variables

# The save needs the locks that this code holds.
_HOLDS_LOCKS = re.compile(r"/logging/|importlib|/tqdm/|/rank/(client|connection)\.py")
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
_handlers: list[object] = []  # C code may still call one that has been taken out again.


class Parking:
    """`park` is called on the training thread, and returns at once if it must not stop there."""

    def __init__(self, park: Callable[[], None], on_abort: Callable[[], None]) -> None:
        """Raises ValueError unless this is the main thread."""
        self._park, self._is_closed = park, False
        self._locks_held = _locks_held(None)
        self._before = signal.signal(variables.PARK_SIGNAL, self._on_interrupt)
        self._libc = ctypes.CDLL(None)
        self._libc.signal.restype, self._libc.signal.argtypes = (
            ctypes.c_void_p,
            (ctypes.c_int, ctypes.c_void_p),
        )

        def hold_abort(_number: int) -> None:
            if threading.get_native_id() != threading.main_thread().native_id:
                on_abort()
            self._libc.signal(signal.SIGABRT, self._on_abort_before)
            signal.raise_signal(signal.SIGABRT)

        # NCCL's watchdog calls abort() on its own thread, and the process lives while that one waits.
        _handlers.append(handler := _Handler(hold_abort))
        self._on_abort_before = self._libc.signal(signal.SIGABRT, ctypes.cast(handler, ctypes.c_void_p))

    def interrupt(self, is_parked: Callable[[], bool]) -> None:
        """The training thread runs no further. If it is inside a collective, it stops on its return."""

        def insist() -> None:
            while not (is_parked() or self._is_closed):
                _thread.interrupt_main(variables.PARK_SIGNAL)  # type: ignore[arg-type]
                time.sleep(0.005)

        console.start_thread("stopping the training thread", insist)

    def close(self) -> None:
        self._is_closed = True
        self._libc.signal(signal.SIGABRT, self._on_abort_before)
        with log.suppress(ValueError, TypeError):
            signal.signal(variables.PARK_SIGNAL, self._before)

    def _on_interrupt(self, _number: int, frame: FrameType | None) -> None:
        # A script that trains while it is being imported holds that lock throughout.
        if not self._is_closed and _locks_held(frame) <= self._locks_held:
            self._park()


@contextlib.contextmanager
def without_handlers() -> Iterator[None]:
    """A script's handler would run on the parked thread, and may save, raise or begin a collective."""
    numbers = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    before = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _locks_held(frame: FrameType | None) -> int:
    return sum(bool(_HOLDS_LOCKS.search(each.f_code.co_filename)) for each, _ in traceback.walk_stack(frame))
