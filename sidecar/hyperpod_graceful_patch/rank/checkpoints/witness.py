"""The step that follows a save, in a few numbers, and how a resumed run's first step compares with it."""

import json
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from ... import log
from . import markers
from .trial import Finding, Severity

VERSION = 1
_LARGEST = 64 * 2**20
# Relative differences. A CPU repeats itself but for the order in which ranks add up; a GPU adds in any order.
_STRICT, _LOOSE_LOSS, _LOOSE_GRADIENT = 2e-6, 2e-3, 3e-2
_NEXT_TO_NOTHING = 1e-3


@dataclass(frozen=True)
class Witness:
    batches: list[str]  # digests, one for each batch of the step
    losses: list[float]
    gradients: dict[str, float] | None  # their norms, or None where we cannot reach them
    rates: list[float]
    moments: dict[str, float]  # a few values of the optimizer's state, which show that it was made anew
    structure: list[str]  # see structure.py, with the classes of the schedulers
    optimizers: list[str]
    hardware: str | None  # of a CPU; on the same kind, a step gives the same numbers
    provisional: bool = False  # A drain left out an evaluation or an epoch's end on its way to the step.
    generators: str | None = None  # their digest, which shows whether an evaluation drew random numbers


def write(folder: Path, rank: int, witness: Witness) -> None:
    """The script may have deleted the checkpoint already. One with no witness still serves."""
    with log.suppress(OSError):
        if markers.state_file(folder, rank).exists():
            markers.create(_path(folder, rank), json.dumps({"version": VERSION, **asdict(witness)}))


def read(folder: Path, rank: int) -> Witness | None:
    """Keys that a later release has added are ignored."""
    with log.suppress(OSError, ValueError, KeyError, TypeError):
        if (path := _path(folder, rank)).exists():
            stored = json.loads(markers.read_file(path, _LARGEST))
            if stored["version"] == VERSION:
                return Witness(
                    **{each.name: stored[each.name] for each in fields(Witness) if each.name in stored}
                )
    return None


def compare(saved: Witness, now: Witness) -> Finding:
    finding = _compare(saved, now)
    if not saved.provisional or finding.severity <= Severity.UNCHECKED:
        return finding
    # An evaluation that draws no random number seldom changes the next step, so the checkpoint is suspect.
    if finding.about_data or (saved.generators and saved.generators == now.generators):
        text = f"{finding.text}, but the drain had no time for what comes before it"
        return Finding(Severity.IN_DOUBT, text, finding.about_data)
    return Finding(Severity.UNCHECKED, "the drain had no time for what comes before the next step")


def compare_first_loss(saved: float, hardware: str | None, now: Witness) -> Finding:
    """For a checkpoint of survivors, who saw no more of the next step than that."""
    is_strict = hardware is not None and hardware == now.hardware
    share, least = (_STRICT, 0.0) if is_strict else (_LOOSE_LOSS, _NEXT_TO_NOTHING)
    if not now.losses or _is_close(saved, now.losses[0], share, least):
        return Finding()
    return Finding(Severity.INEXACT, f"the next step's loss is {now.losses[0]:.7g}, and was {saved:.7g}")


def _compare(saved: Witness, now: Witness) -> Finding:
    if saved.batches != now.batches:
        return Finding(Severity.INEXACT, "the next step has other data", about_data=True)
    if saved.optimizers != now.optimizers:
        return Finding(Severity.BAD, f"the optimizers are {now.optimizers}, and were {saved.optimizers}")
    before, after = saved.gradients or {}, now.gradients or {}
    if other := sorted(before.keys() ^ after.keys()):
        return Finding(Severity.BAD, f"the next step gives gradients to other parameters, such as {other[0]}")
    totals = {
        "loss": (sum(saved.losses), sum(now.losses)),
        "gradient norm": (math.hypot(*before.values()), math.hypot(*after.values())),
    }
    for name, (was, now_is) in totals.items():
        if _is_far(was, now_is):
            return Finding(Severity.BAD, f"the next step's {name} is {now_is:.6g}, and was {was:.6g}")

    is_strict = saved.hardware is not None and saved.hardware == now.hardware
    loss, gradient = (_STRICT, _STRICT) if is_strict else (_LOOSE_LOSS, _LOOSE_GRADIENT)
    typical = totals["gradient norm"][0] / math.sqrt(len(before) or 1)
    pairs = [("loss", *totals["loss"], loss, 0.0 if is_strict else _NEXT_TO_NOTHING)]
    pairs += [(f"gradient of {name}", was, after[name], gradient, typical) for name, was in before.items()]
    if not saved.provisional:  # The schedulers may step in what was left out.
        pairs += [
            ("learning rate", *both, _STRICT, 0.0) for both in zip(saved.rates, now.rates, strict=False)
        ]
    pairs += [
        (f"optimizer state {name}", was, now.moments.get(name, 0.0), _LOOSE_GRADIENT, 0.0)
        for name, was in saved.moments.items()
    ]
    for name, was, now_is, share, least in pairs:
        if not _is_close(was, now_is, share, least):
            return Finding(Severity.INEXACT, f"the next step's {name} is {now_is:.7g}, and was {was:.7g}")
    if other := sorted({*saved.structure} ^ {*now.structure}):
        return Finding(
            Severity.INEXACT, f"{other[0]} is {'missing' if other[0] in saved.structure else 'new'}"
        )
    if saved.gradients is None or not saved.losses:
        return Finding(Severity.UNCHECKED, "the next step's loss or gradients are out of reach")
    return Finding()


def _is_close(was: float, now: float, share: float, least: float) -> bool:
    if not (math.isfinite(was) and math.isfinite(now)):  # A loss scale that is too high gives these.
        return math.isfinite(was) == math.isfinite(now)
    return abs(was - now) <= share * max(abs(was), abs(now), least if math.isfinite(least) else 0.0)


def _is_far(was: float, now: float) -> bool:
    return math.isfinite(was) and not _is_close(was, now, 0.5, 2 * _NEXT_TO_NOTHING)


def _path(folder: Path, rank: int) -> Path:
    return markers.state_file(folder, rank).with_suffix(".witness")
