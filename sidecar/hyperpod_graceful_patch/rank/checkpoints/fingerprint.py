"""What was in memory at a save, in a few numbers, and how a resumed run compares with it."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Relative differences: of the same values summed on other hardware, and of values cast to 16 bits.
_SAME = 1e-5
_CAST = 1e-2


class Measure(NamedTuple):
    count: int  # type: ignore[assignment]
    dtype: str
    squares: float  # Their sum adds up across shards, and survives a cast.
    ordered: float | None  # between -1 and 1; it changes with the order and the signs of the first values
    is_short: bool  # the values fit in 16 bits, so they may have been cast
    sampled: bool


@dataclass(frozen=True)
class Fingerprint:
    step: int
    learning_rates: list[float]
    weights: dict[str, Measure]  # those that train
    optimizer: dict[str, Measure]
    frozen: dict[str, Measure] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return all(math.isfinite(each.squares) for each in self.weights.values())

    def stored(self) -> dict[str, Any]:
        tables = {name: {k: tuple(v) for k, v in getattr(self, name).items()} for name in _TABLES}
        return {"step": self.step, "learning_rates": self.learning_rates, **tables}

    @classmethod
    def load(cls, stored: dict[str, Any]) -> "Fingerprint":
        tables = {name: {k: Measure(*v) for k, v in stored[name].items()} for name in _TABLES}
        return cls(stored["step"], stored["learning_rates"], **tables)


_TABLES = {"weights": "the weights", "optimizer": "the optimizer", "frozen": "the frozen weights"}


@dataclass
class Verdict:
    differs: str | None = None  # the first thing that certainly does
    unsure: list[str] = field(default_factory=list)  # the parts that could not be compared


def compare(saved: Fingerprint, loaded: Fingerprint, sharded: bool) -> Verdict:
    if not loaded.finite:
        return Verdict("its weights are not finite")
    if loaded.step != saved.step:
        return Verdict(f"the step is {loaded.step}, and was {saved.step}")
    rates = zip(saved.learning_rates, loaded.learning_rates, strict=False)
    if not all(math.isclose(*pair, rel_tol=_SAME) for pair in rates):
        return Verdict(f"the learning rates are {loaded.learning_rates}, and were {saved.learning_rates}")
    verdict = Verdict(
        unsure=["the learning rates"] * (len(saved.learning_rates) != len(loaded.learning_rates))
    )
    for table, words in _TABLES.items():
        now = getattr(loaded, table)
        for name, before in getattr(saved, table).items():
            same = _is_same(before, now[name]) if name in now else None
            # An optimizer with no state at all has not been loaded. A sharded one may load it only later.
            if same is False or (table == "optimizer" and before.squares and not (now or sharded)):
                return Verdict(f"{name} in {words} is not as it was saved")
            if same is None and table != "frozen" and words not in verdict.unsure:
                verdict.unsure.append(words)
    return verdict


def merged(shards: Iterable[Fingerprint]) -> Fingerprint:
    """Of all ranks together, to compare with another number of ranks."""
    first, *others = shards
    tables = {}
    for table in _TABLES:
        total: dict[str, Measure] = {}
        for shard in (first, *others):
            for name, part in getattr(shard, table).items():
                if part.count and not part.sampled:
                    total[name] = _added(total.get(name), part)
        tables[table] = total
    return dataclasses.replace(first, **tables)  # type: ignore[arg-type]


def _added(total: Measure | None, part: Measure) -> Measure:
    count, squares = (total.count, total.squares) if total else (0, 0.0)
    return part._replace(count=count + part.count, squares=squares + part.squares, ordered=None)


def _is_same(before: Measure, now: Measure) -> bool | None:
    """None if that cannot be told."""
    scale = 1.0
    if before.ordered is None:  # They are sums over ranks, of which any number may hold the same values.
        small, large = sorted((before.count, now.count))
        if small // math.gcd(small, large) > 1024:
            return None  # They are padded, or are not the same tensor.
        scale = before.count / now.count
    elif (before.count, before.sampled) != (now.count, now.sampled):
        return None
    if not math.isfinite(before.squares):
        return None
    first, second = math.sqrt(before.squares), math.sqrt(now.squares * scale)
    gap = abs(first - second) / max(first, second, 1e-30) if math.isfinite(second) else math.inf
    gap = max(gap, abs((before.ordered or 0.0) - (now.ordered or 0.0)))
    if gap <= _SAME or (gap <= _CAST and before.dtype != now.dtype):
        return True
    # Small values, such as an optimizer's, can vanish in a cast to float16.
    if (gap <= _CAST and now.is_short) or (
        before.dtype != now.dtype and first < 1e-3 * math.sqrt(before.count)
    ):
        return None
    return False
