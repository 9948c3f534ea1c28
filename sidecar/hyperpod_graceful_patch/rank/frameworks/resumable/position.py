"""Where a loop is: the epoch, the pass over a loader within it, and the batch."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...checkpoints.state import generators, loaders, plain
from ...checkpoints.state.reader import Reader
from ...checkpoints.state.training import Stored
from ...wrapping import replaced
from ..trainer_loop import TrainerLoop
from .keywords import Keywords


class Source:
    """A loader and the reader that follows it. That of Accelerate's follows the loader inside."""

    def __init__(self, loop: TrainerLoop, loader: Any, is_remade: bool) -> None:
        self.loader, self.is_remade = loader, is_remade
        self._is_accelerates = type(loader).__module__.startswith("accelerate")
        self._inner = loader.base_dataloader if type(loader).__name__ == "DataLoaderShard" else None
        followed = _Opaque(loader) if self._is_accelerates else loader
        followed = followed if self._inner is None else self._inner
        # Accelerate reads one batch ahead, and the loop reads one ahead of a stream.
        ahead = (self._inner is not None) + (loaders.length(loader) is None)
        self.reader = Reader(followed, ahead, loop.client.say, loop.guard, is_remade)

    def __iter__(self) -> Iterator[Any]:
        if self._inner is None:
            yield from self.reader
        else:
            with replaced(self._inner, "__iter__", self.reader.__iter__):  # Accelerate calls it by name.
                yield from self.loader

    def capture(self, given: int) -> Stored:
        """`given` is how many batches of this pass the script has had. With 0 it is between two passes."""
        reader = self.reader
        place = reader.capture(reader.count - given) if given else reader.between_passes()
        return {
            # The state_dict of a loader inside Accelerate's lacks the order, so that loader is read again.
            "reader": place | {"own": None} if self._is_accelerates else place,
            "length": loaders.length(self.loader),
            "is_remade": self.is_remade,
            "iteration": getattr(self.loader, "iteration", None) if self._is_accelerates else None,
        }

    def restore_epoch(self, stored: Stored) -> None:
        """Accelerate counts the passes itself, and shuffles by that count."""
        if self._is_accelerates and stored["iteration"] is not None:
            self.loader.set_epoch(stored["iteration"])


class _Opaque:
    """Hides a loader's parts, so that a resume reads it again. Accelerate's dispatcher reads on rank 0."""

    __slots__ = ("_loader",)

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


class Position:
    def __init__(self, loop: TrainerLoop, keywords: Keywords) -> None:
        self.epoch = 0
        self.passes = 0  # how many this epoch has begun; with 0 the loop is between two epochs
        self.index = 0  # of the batch that comes next
        self.is_at_end = False
        self.epoch_start: Stored | None = None  # what the lines before the epoch's first pass began with
        self.sources: dict[int, Source] = {}  # by the number of the pass
        self.unseen: dict[int, Stored] = {}  # the checkpoint's, of loaders that this start has yet to meet
        self._loop, self._keywords = loop, keywords

    def begin_epoch(self) -> None:
        self.epoch_start = {
            "generators": plain.encode(generators.of_process()),
            "objects": self._keywords.small(),
        }

    def follow(self, loader: Iterable[Any]) -> Source:
        """The source for the pass that has just begun."""
        number = self.passes - 1
        found = next((each for each in self.sources.values() if each.loader is loader), None)
        if found is None:
            is_remade = number in self.sources or self.unseen.get(number, {}).get("is_remade", False)
            found = Source(self._loop, loader, is_remade)
        self.sources[number] = found
        return found

    def capture(self) -> Stored:
        """This rank's place, dicts and small state_dicts. It is cheap, and right only at a safe point."""
        current = self.passes - 1
        sources = {at: each.capture(self.index * (at == current)) for at, each in self.sources.items()}
        return {
            "epoch": self.epoch,
            "passes": self.passes,
            "index": self.index,
            "epoch_start": self.epoch_start if self.passes else None,
            "sources": {**sources, **self.unseen},
            "objects": self._keywords.small(),
        }
