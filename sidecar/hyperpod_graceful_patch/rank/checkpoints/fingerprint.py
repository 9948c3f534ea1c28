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
    sampled: bool = False  # Release 0.3.0 summed only some rows of what was frozen, and of an optimizer.


@dataclass(frozen=True)
class Fingerprint:
    step: int
    learning_rates: list[float]
    weights: dict[str, Measure]  # those that train
    optimizer: dict[str, Measure]
    frozen: dict[str, Measure] = field(default_factory=dict)
    optimizers: list[str] | None = None  # their classes

    @property
    def finite(self) -> bool:
        return all(math.isfinite(each.squares) for each in self.weights.values())

    def stored(self) -> dict[str, Any]:
        tables = {name: {k: tuple(v) for k, v in getattr(self, name).items()} for name in _TABLES}
        return {
            "step": self.step,
            "learning_rates": self.learning_rates,
            "optimizers": self.optimizers,
            **tables,
        }

    @classmethod
    def load(cls, stored: dict[str, Any]) -> "Fingerprint":
        tables = {name: {k: Measure(*v) for k, v in stored[name].items()} for name in _TABLES}
        return cls(stored["step"], stored["learning_rates"], **tables, optimizers=stored.get("optimizers"))


_TABLES = {"weights": "the weights", "optimizer": "the optimizer", "frozen": "the frozen weights"}


@dataclass
class Comparison:
    differs: str | None = None  # the first thing that certainly does
    table: str = ""  # that it is in
    is_mild: bool = False  # It is a frozen helper of the script's, which no checkpoint holds.
    agreed: list[str] = field(default_factory=list)
    unsure: list[str] = field(default_factory=list)  # the parts that could not be compared


def compare(saved: Fingerprint, loaded: Fingerprint, sharded: bool) -> Comparison:
    if not loaded.finite:
        return Comparison("its weights are not finite", "weights")
    if loaded.step != saved.step:
        return Comparison(f"the step is {loaded.step}, and was {saved.step}")
    if saved.optimizers and loaded.optimizers and saved.optimizers != loaded.optimizers:
        return Comparison(f"the optimizers are {loaded.optimizers}, and were {saved.optimizers}")
    is_replaced = bool(saved.optimizers) and loaded.optimizers is None
    found = Comparison()
    for table, words in _TABLES.items():
        now = getattr(loaded, table)
        same = {
            name: _is_same(was, now[name]) if name in now else None
            for name, was in getattr(saved, table).items()
        }
        if table == "optimizer" and is_replaced:
            same = dict.fromkeys(same)
        for name, is_same in same.items():
            if is_same is False or (
                name not in now and _is_lost(table, name, saved, now, sharded) and not is_replaced
            ):
                is_mild = table == "frozen" and not name.startswith("model.")
                return Comparison(f"{name} in {words} is not as it was saved", table, is_mild)
        if table != "frozen":
            (found.unsure if None in same.values() else found.agreed).append(words)
    rates = list(zip(saved.learning_rates, loaded.learning_rates, strict=False))
    if is_replaced or len(saved.learning_rates) != len(loaded.learning_rates):
        found.unsure.append("the learning rates")
    elif all(math.isclose(*pair, rel_tol=_SAME) for pair in rates):
        found.agreed.append("the learning rates")
    else:
        return Comparison(f"the learning rates are {loaded.learning_rates}, and were {saved.learning_rates}")
    return found


def _is_lost(table: str, name: str, saved: Fingerprint, now: dict[str, Measure], sharded: bool) -> bool:
    """Whether it matters that a tensor is missing. Shards have other names once they are cut otherwise."""
    if table == "optimizer":
        has_state = any(not each.endswith(".master") for each in now)
        return bool(saved.optimizer[name].squares) and not name.endswith(".master") and not has_state
    return table == "weights" and name.startswith("model.") and not sharded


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
    if not math.isfinite(before.squares):
        return None
    if before.ordered is not None:
        return _is_close(before, now, 1.0) if before.count == now.count else None
    # They are sums over ranks. Padding adds nothing, but any number of ranks may hold the same values.
    small, large = sorted((before.count, now.count))
    if _is_close(before, now, 1.0):
        return True
    return (
        None if small // math.gcd(small, large) > 1024 else _is_close(before, now, before.count / now.count)
    )


def _is_close(before: Measure, now: Measure, scale: float) -> bool | None:
    first, second = math.sqrt(before.squares), math.sqrt(now.squares * scale)
    gap = abs(first - second) / max(first, second, 1e-30) if math.isfinite(second) else math.inf
    gap = max(0.0 if before.sampled else gap, abs((before.ordered or 0.0) - (now.ordered or 0.0)))
    if gap <= _SAME or (gap <= _CAST and before.dtype != now.dtype):
        return True
    # Small values, such as an optimizer's, can vanish in a cast to float16.
    has_vanished = before.dtype != now.dtype and first < 1e-3 * math.sqrt(before.count)
    return None if has_vanished or (gap <= _CAST and now.is_short and not before.is_short) else False
