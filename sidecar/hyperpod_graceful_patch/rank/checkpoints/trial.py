"""Decides what follows when a resumed run differs: another approach or checkpoint, or a verdict.

Nothing in a script tells whether a flag of its own may be restored, whether an epoch's first hooks must run
again, or whether it skips its data by itself. So the ranks try, and keep what agrees with the witness.
"""

import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

_MOST_TRIED = 5
MOST_RESTARTS = 20


class Severity(enum.IntEnum):
    AGREES = 0
    UNCHECKED = 1
    IN_DOUBT = 2  # Another approach is worth a try. If none agrees, the verdict is still `unchecked`.
    INEXACT = 3
    BAD = 4
    RAISED = 5


@dataclass(frozen=True)
class Finding:
    severity: Severity = Severity.AGREES
    text: str = ""
    about_data: bool = False


class Restored(enum.IntEnum):
    """Which of the script's own attributes are put back."""

    SAFE = 0  # all, but for flags where something that they may stand for is missing
    NO_FLAGS = 1
    NONE = 2
    ALL = 3


@dataclass(frozen=True)
class Approach:
    restored: int = Restored.SAFE
    reruns_epoch_start: bool = False
    skips_data: bool = True


@dataclass(frozen=True)
class Tried:
    approach: Approach
    severity: int


# Whether an epoch's first hooks may be tried again. Those that write files are the last resort.
Rerun = Literal["never", "last", "harmless"]
# What the next start does. "again" tries an approach, and "final" takes the best one whatever it shows.
# "bad" skips the checkpoint, "scripts" takes the script's own choice, and "other" takes no checkpoint of the
# run. With "plain" the framework resumes alone.
Mode = Literal["again", "final", "bad", "scripts", "other", "plain"]


@dataclass(frozen=True)
class Plan:
    """What a restart is for. `serial` and `step` name the checkpoint that the ranks had loaded."""

    mode: Mode
    why: str = ""
    approach: Approach | None = None
    tried: tuple[Tried, ...] = ()
    loop: str = ""
    serial: int = 0
    step: int = 0


@dataclass(frozen=True)
class Situation:
    scripts_choice: Literal["none", "this", "older"]
    is_other_command: bool
    has_witness: bool


def approaches(first: Approach, restored: Sequence[int], rerun: Rerun, data_differs: bool) -> list[Approach]:
    """The likeliest first. `restored` holds the ways that would differ from each other."""
    reruns = [first.reruns_epoch_start, *[not first.reruns_epoch_start] * (rerun != "never")]
    found = [Approach(way, each) for each in reruns for way in restored]
    if rerun == "harmless":
        found.sort(
            key=lambda each: (each.restored != first.restored) + (each.reruns_epoch_start != reruns[0])
        )
    unskipped = [Approach(way, reruns[0], False) for way in dict.fromkeys((first.restored, restored[-1]))]
    return [*unskipped[:1], *found, *unskipped[1:]] if data_differs else found


def next_plan(
    tried: tuple[Tried, ...], finding: Finding, candidates: Sequence[Approach], situation: Situation
) -> Plan | None:
    """`tried` ends with this start. None means that training goes on from it, or fails with its exception."""
    if finding.severity <= Severity.UNCHECKED:
        return None
    plan, known = Plan("again", finding.text, None, tried), [each.approach for each in tried]
    untried = [each for each in candidates if each not in known]
    if untried and len(tried) < _MOST_TRIED:
        return dataclasses.replace(plan, approach=untried[0])
    best = min(tried, key=lambda each: each.severity)
    if situation.is_other_command and best.severity < Severity.RAISED:
        return Plan("other", f"the command has changed, and {finding.text}")
    if best.severity == Severity.RAISED:
        if situation.scripts_choice != "none":
            return Plan("plain" if situation.scripts_choice == "this" else "scripts", finding.text)
        if not situation.has_witness:
            return None  # The script may raise at this step in any case.
        return dataclasses.replace(plan, mode="bad" if len(tried) > 1 else "again", approach=known[-1])
    if best.severity == Severity.BAD and situation.scripts_choice != "this":
        return Plan("bad", finding.text)
    if situation.scripts_choice == "older":
        return Plan("scripts", finding.text)
    is_as_good = best.approach == known[-1]
    return None if is_as_good else Plan("final", finding.text, best.approach)
