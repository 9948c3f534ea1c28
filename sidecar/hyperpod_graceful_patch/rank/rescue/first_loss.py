"""The loss of the first batch after an update. It is all the witness that a broken step can give."""

from collections.abc import Callable
from typing import Any

from ..checkpoints import next_step
from ..checkpoints.state import tensors
from ..wrapping import Hooks


class FirstLoss:
    """A loop watches its steps for this as it does for a NextStep."""

    def __init__(self, count_collectives: Callable[[], object]) -> None:
        self._count = count_collectives
        self.clear()

    def clear(self) -> None:
        self._before = self._count()
        self._loss: Any = None
        self._has_begun = self._is_sound = False

    def batch(self, _batch: Any) -> None:
        if not self._has_begun:
            self._before, self._has_begun = self._count(), True

    def loss(self, loss: Any) -> None:
        if self._loss is None:
            # On a device, a collective in the forward may yet be aborted, and leave garbage in the loss.
            self._loss, self._is_sound = loss.detach(), loss.is_cpu or self._before == self._count()

    def watch_backward(self, owner: Any, _engine: Any, hooks: Hooks) -> None:
        def backward(original: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
            self.loss(loss)
            return original(loss, *args, **kwargs)

        hooks.wrap(owner, "backward", backward)

    def end(self) -> None:
        return

    def stored(self) -> tuple[float, str | None] | None:
        """With the hardware, as in a Witness."""
        if self._loss is None or not self._is_sound:
            return None
        return float(tensors.local(self._loss).float().sum()), next_step.hardware([self._loss])
