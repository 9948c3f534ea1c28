"""The debug log, which HYPERPOD_GRACEFUL_LOG=debug turns on: each decision, and each error that we survive.

Every rank imports this, so `logging` is loaded only when there is something to write.
"""

from __future__ import annotations

import os

from . import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    import logging
    from types import TracebackType

IS_ON = os.environ.get(variables.LOG, "").lower() == "debug"

_FORMAT = "[hyperpod-graceful] debug %(asctime)s pid %(process)d %(module)s:%(lineno)d: %(message)s"
_loggers: list[logging.Logger] = []


def debug(text: str, *values: object) -> None:
    """Inside an `except` block, use `ignored`, which adds the traceback."""
    if IS_ON:
        _logger().debug(text, *values, stacklevel=2)


def ignored() -> None:
    """Shows the exception that is being handled."""
    if IS_ON:
        _logger().debug("going on after this error", exc_info=True, stacklevel=2)


class suppress:
    """Like the standard library's, but the debug log shows what was swallowed."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        return None

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> bool:
        if IS_ON and isinstance(error, self._kinds):
            _logger().debug("going on after this error", exc_info=error, stacklevel=2)
        return isinstance(error, self._kinds)


def _logger() -> logging.Logger:
    if not _loggers:
        import logging

        # With a root and a manager of its own, neither we nor the script can change the other's logging.
        logger = logging.RootLogger(logging.DEBUG)
        logger.manager = logging.Manager(logger)
        handler = logging.StreamHandler(open(2, "w", errors="replace", closefd=False))  # noqa: SIM115
        handler.setFormatter(logging.Formatter(_FORMAT))
        logger.addHandler(handler)
        _loggers.append(logger)
    return _loggers[0]
