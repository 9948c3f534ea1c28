"""What `resumable()` returns. With no loop of ours behind it, it only iterates and counts."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from .... import variables
from ....protocol import rank_link
from ...exceptions import tell_parent
from ...wrapping import Hooks
from .keywords import Keywords
from .loop import ResumableLoop
from .updates import Updates

Item = TypeVar("Item")

_ONE_LOOP = (
    "this run's loop has already begun. Put all its passes within one run.epochs(), "
    "and call resumable() again for another stage"
)


class Sized(Generic[Item]):
    """An iterable with the length of the whole, also after a resume, as progress bars ask for one."""

    def __init__(self, iterate: Callable[[], Iterator[Item]], whole: Any) -> None:
        self._iterate, self._whole = iterate, whole

    def __iter__(self) -> Iterator[Item]:
        return self._iterate()

    def __len__(self) -> int:
        return len(self._whole)


class Run:
    def __init__(self, folder: str, objects: dict[str, Any]) -> None:
        keywords = Keywords(objects)
        self._updates = Updates(keywords)
        self._has_begun = self._in_epoch = self._has_pass = False
        self._open_pass: object | None = None
        self._loop: ResumableLoop | None = None
        if os.environ.get(variables.CHECKPOINT) == "auto":
            self._loop = ResumableLoop.begin(folder, keywords, self._updates)
        elif variables.RANK_SOCKET in os.environ:
            tell_parent(rank_link.StartupWarning("resumable() only iterates, since checkpoint is not auto"))

    @property
    def step(self) -> int:
        """How many updates the run has made, over all its starts."""
        return self._updates.count

    def epochs(self, *bounds: int) -> Sized[int]:
        """As `range(*bounds)`, from the epoch that the run had reached."""
        numbers = _counting(bounds)
        return Sized(lambda: self._epochs(numbers), numbers)

    def batches(self, loader: Iterable[Item]) -> Sized[tuple[int, Item]]:
        """As `enumerate(loader)`, from the batch that the run had reached."""
        return Sized(lambda: self._pass(loader, None), loader)

    def steps(self, *bounds: int) -> Sized[int]:
        """As `range(*bounds)`, from where the run had got to. It is for a loop that has no loader."""
        numbers = _counting(bounds)
        return Sized(lambda: (index for index, _ in self._pass(numbers, numbers)), numbers)

    def _epochs(self, numbers: range, has_head: bool = True) -> Generator[int, None, None]:
        if self._has_begun:
            raise RuntimeError(_ONE_LOOP)
        self._has_begun = True
        epochs = self._loop.epochs(numbers, has_head) if self._loop else (each for each in numbers)
        with Hooks() as hooks, contextlib.closing(epochs):
            self._updates.install(hooks)
            hooks.callback(setattr, self, "_in_epoch", False)
            for epoch in epochs:
                self._in_epoch, self._has_pass, self._open_pass = True, False, None
                yield epoch
                if not self._has_pass:  # The script reads its data by itself, so the epoch is one batch.
                    self._updates.end_batch()

    def _pass(self, loader: Iterable[Any], numbers: range | None) -> Iterator[tuple[int, Any]]:
        if not self._in_epoch:  # The pass is the whole loop.
            with contextlib.closing(self._epochs(range(1), has_head=False)) as epochs:
                for _ in epochs:
                    yield from self._pass(loader, numbers)
        elif self._open_pass:  # A pass within a batch, such as an evaluation, is part of that batch.
            yield from _numbered(loader, numbers)
        else:
            batches = self._loop.batches(loader, numbers) if self._loop else _numbered(loader, numbers)
            self._has_pass, self._open_pass = True, batches
            try:
                for each in batches:
                    self._updates.begin_batch()
                    yield each
                    self._updates.end_batch()
            finally:
                batches.close()
                if self._open_pass is batches:
                    self._open_pass = None


def _numbered(loader: Iterable[Any], numbers: range | None) -> Generator[tuple[int, Any], None, None]:
    yield from enumerate(loader, numbers.start if numbers else 0)


def _counting(bounds: tuple[int, ...]) -> range:
    if len(bounds) not in (1, 2):
        raise TypeError("give a count, or a start and a stop")
    return range(*bounds)
