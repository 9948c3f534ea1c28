"""Decides which step the survivors save, which of them do, and what each rank's state was there."""

import collections
from dataclasses import dataclass, field

from ...protocol.records import Checkpoint
from . import notes
from .notes import History, InDoubt, Note, Point


@dataclass(frozen=True)
class Report:
    """What one survivor has."""

    histories: dict[int, History]  # by rank: its own, and those that it keeps for its neighbours
    marks: dict[Point, int]  # to which it can go back, each with its step
    why_none: str = ""
    saved: Checkpoint | None = None  # the last whole checkpoint that it knows of
    more: Note = field(default_factory=dict)  # for its own note at any of those marks


@dataclass(frozen=True)
class Plan:
    point: Point
    team: list[int]  # the survivor that saves each shard
    notes: list[Note]  # of every rank
    worked_out: list[int]  # the ranks that had not ended the step


def plan(reports: dict[int, Report], shards: list[int]) -> Plan:
    """`shards` holds each rank's shard, which is 0 throughout under DDP. Raises InDoubt."""
    histories: dict[int, History] = {}
    for report in reports.values():
        for rank, each in report.histories.items():
            histories[rank] = max(histories.get(rank, each), each, key=lambda history: history.latest)
    doubts = []
    for point in sorted({each for report in reports.values() for each in report.marks}, reverse=True):
        try:
            return _at(point, reports, histories, shards)
        except InDoubt as doubt:
            doubts.append(doubt)
    reasons = [each.why_none for each in reports.values() if each.why_none]
    raise doubts[0] if doubts else InDoubt(min(reasons, default="no rank has answered"))


def _at(point: Point, reports: dict[int, Report], histories: dict[int, History], shards: list[int]) -> Plan:
    able = collections.defaultdict(list)
    for rank in sorted(rank for rank, report in reports.items() if point in report.marks):
        able[shards[rank]].append(rank)
    if lacking := {*shards} - able.keys():
        raise InDoubt(f"no survivor holds shard {min(lacking)} as it was at the end of a step")
    found, worked_out = [], []
    for rank, shard in enumerate(shards):
        history = histories.get(rank, History())
        if (note := history.at(point)) is None:
            note = _work_out(rank, history, [histories[each] for each in able[shard][:3]], point)
            worked_out.append(rank)
        if doubt := note.get((notes.DOUBT, None, None)):
            raise InDoubt(doubt)
        found.append(note | reports[rank].more if rank in reports and point in reports[rank].marks else note)
    team, shared = [able[shard][0] for shard in sorted(able)], (notes.SHARED, None, None)
    for note, shard in zip(found, shards, strict=True):
        theirs, savers = note.get(shared, {}), found[team[shard]].get(shared, {})
        if other := [name for name in theirs.keys() | savers.keys() if theirs.get(name) != savers.get(name)]:
            raise InDoubt(f"{min(other)} differs between the ranks, and is too large to be kept at each step")
    return Plan(point, team, found, worked_out)


def _work_out(rank: int, history: History, survivors: list[History], point: Point) -> Note:
    before_update = Point(point.update, 0)
    theirs = history.at(before_update) if point.mark == 1 else None
    if theirs is None:
        raise InDoubt(f"no survivor has rank {rank}'s generators and place in the data")
    try:
        first, *others = [
            notes.worked_out(theirs, each.at(before_update) or {}, each.at(point) or {}) for each in survivors
        ]
        for other in others:
            if names := notes.state_in(
                {key: None for key in {*first, *other} if first.get(key) != other.get(key)}
            ):
                raise InDoubt(
                    f"{notes.name_of(min(names, key=repr))} changes after an update, on some ranks only"
                )
    except InDoubt as doubt:
        raise InDoubt(f"rank {rank} had not ended its step, and {doubt}") from None
    return first
