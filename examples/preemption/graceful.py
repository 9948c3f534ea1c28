"""`resumable`, also for a job that runs without hyperpod-graceful. Copy it beside your script."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer


class _Batches:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Any:
        return enumerate(self._loader)

    def __len__(self) -> int:
        return len(self._loader)


class _OnlyIterates:
    """It saves nothing. `step` counts the steps of the first optimizer."""

    epochs = steps = range

    def __init__(self, _folder: Any, /, **objects: Any) -> None:
        self.step = 0
        for each in [each for each in objects.values() if isinstance(each, Optimizer)][:1]:
            getattr(each, "optimizer", each).register_step_post_hook(self._count)

    def batches(self, loader: Iterable[Any]) -> _Batches:
        return _Batches(loader)

    def _count(self, *_: Any) -> None:
        self.step += 1


try:
    from hyperpod_graceful_rank import resumable
except ImportError:
    resumable = _OnlyIterates
