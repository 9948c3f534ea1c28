"""The timer of `checkpoint-every`. It runs on rank 0 alone, and asks all ranks to save."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Iterator

from .. import variables
from ..protocol import rank_link
from .client import RankClient

# With `auto`, training runs this many times as long as the last save took, which keeps saving under 2%.
_TRAINING_PER_SAVE = 55
_LEAST_AUTO = 5.0
_BYTES_PER_SECOND = 200e6  # a slow volume's, by which the first save's time is guessed
_UNKNOWN_SAVE_SECONDS = 0.5
_ASK_AGAIN = 60.0  # after a request that nobody has answered, as when there is no job link


def interval(setting: str, save_seconds: float) -> float:
    """The seconds of training between two saves. Training always gets at least half of the time."""
    if setting == "auto":
        return max(_LEAST_AUTO, _TRAINING_PER_SAVE * save_seconds)
    return max(float(setting), save_seconds)


def reason_for(due: list[rank_link.SaveRequest]) -> str:
    """One save answers all requests that are due, and takes the weightiest reason."""
    if any(request.stop for request in due):
        return "drain"
    return "timer" if all(request.id.startswith(rank_link.TIMED) for request in due) else "request"


class Timer:
    def __init__(self, client: RankClient) -> None:
        self._client, self._setting = client, os.environ.get(variables.CHECKPOINT_EVERY)
        self._changed = threading.Condition()
        self._due: float | None = None  # None while it is not running
        self._save_seconds = 0.0
        self._saving = False

    @property
    def is_waiting(self) -> bool:
        """Whether it is set, and has not been started."""
        return bool(self._setting) and self._due is None

    def start(self, checkpoint_bytes: int | None) -> None:
        if not self._setting or self._due is not None:
            return
        guess = _UNKNOWN_SAVE_SECONDS if checkpoint_bytes is None else checkpoint_bytes / _BYTES_PER_SECOND
        if self._setting == "auto":
            self._save_seconds = self._save_seconds or guess
        try:
            self._due = time.monotonic() + interval(self._setting, self._save_seconds)
        except ValueError:
            self._client.warn(
                f"no timed saves: {self._setting!r} is neither auto nor seconds", protected=True
            )
            return
        threading.Thread(target=self._run, name="hyperpod-graceful-timer", daemon=True).start()

    def reset(self, save_seconds: float | None) -> None:
        """Follows any whole checkpoint. With None, the time that the last save took still holds."""
        with self._changed:
            if save_seconds is not None:
                self._save_seconds = save_seconds
            if self._setting and self._due is not None:
                self._due = time.monotonic() + interval(self._setting, self._save_seconds)
                self._changed.notify()

    def hold(self) -> None:
        """For a save that the script makes, between two of our calls. `release` ends it, whole or not."""
        self._saving = True

    def release(self, save_seconds: float | None) -> None:
        with self._changed:
            self._saving = False
            self.reset(save_seconds)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """The timer asks for no save while one is under way."""
        self._saving = True
        try:
            yield
        finally:
            with self._changed:
                self._saving = False
                self._changed.notify()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """For a save that was asked for. If it fails, the next is tried after a whole interval."""
        began = time.monotonic()
        with self.held():
            try:
                yield
            finally:
                self.reset(max(self._save_seconds, time.monotonic() - began))

    def stop(self) -> None:
        with self._changed:
            self._due = None
            self._changed.notify()

    def _run(self) -> None:
        names = (f"{rank_link.TIMED}{os.urandom(4).hex()}-{number}" for number in itertools.count())
        with self._changed:
            while self._due is not None:
                left = self._due - time.monotonic()
                if left > 0 or self._saving:
                    self._changed.wait(None if self._saving else left)
                    continue
                self._due = time.monotonic() + max(_ASK_AGAIN, interval(self._setting or "", 0.0))
                if not self._client.stopping:
                    self._client.send(rank_link.SaveDue(next(names)))
