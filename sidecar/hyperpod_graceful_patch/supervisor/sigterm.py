"""Tells a rank whether its SIGTERM went to every process at once. Any other acts as it would without us."""

import signal
import time
from collections.abc import Callable

from .. import log, waiting
from ..core.history import History
from ..processes import output, proc, ranks
from ..protocol.rank_link import GotSigterm, SigtermAnswer

_AT_ONCE_SECONDS = 0.5  # Whoever signals every process does so one by one, and the parent may come last.


def answer(history: History, pid: int, asked: GotSigterm, is_draining: Callable[[], bool]) -> SigtermAnswer:
    process, worker = proc.find(pid), ranks.worker_of(pid, history.current.workers)
    if not (process and worker):
        return SigtermAnswer()
    deadline = time.monotonic() + _AT_ONCE_SECONDS
    waiting.until(lambda: is_draining() or signal.SIGTERM in worker.signals, deadline, 0.01)
    # We or the launcher have sent it on purpose. We never mean a DataLoader's worker.
    was_meant = signal.SIGTERM in worker.signals and not ranks.is_helper(process)
    if was_meant and worker.had_handler:  # The handler that we saw may have been our own.
        worker.had_handler = asked.has_handler
    ignore = is_draining() and not was_meant
    log.debug("pid %d got SIGTERM; it is to ignore that: %s", pid, ignore)
    if ignore:
        output.take_over_from_dead_readers(process)
    return SigtermAnswer(ignore)
