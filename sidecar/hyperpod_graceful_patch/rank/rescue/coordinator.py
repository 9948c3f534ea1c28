"""The survivor that asks all others what they have, has some of them save, and tells all how that went."""

import concurrent.futures
import datetime
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ... import log
from ...protocol.rank_link import Loss, Rescued
from ..checkpoints.identity import digest
from ..checkpoints.state.tensors import torch
from ..errors import describe
from . import planning
from .calls import Channel, Switchboard
from .notes import InDoubt
from .writing import Order

ASKS = "asks"  # begins the coordinator's call
CALL_SECONDS = 2.0
_MOST_CALLS = 128  # at once


def claim(folder: Path, switchboard: Switchboard) -> Path | None:
    """The first survivor to make this file coordinates. If there are two, both save the right step."""
    path = folder / f"coordinator-{digest(switchboard.roster[0].key.hex())}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    except FileExistsError:
        return None
    except OSError:  # Then the save will fail too, and say why.
        log.ignored()
    return path


def coordinate(
    switchboard: Switchboard, rank: int, loss: Loss, lost: Collection[int], seconds: float
) -> None:
    """Its own rank is called as any other is."""
    channels: dict[int, Channel] = {}

    def ask(other: int) -> planning.Report | None:
        with log.suppress(OSError):
            channels[other] = channel = switchboard.call(other, CALL_SECONDS)
            channel.send((ASKS, loss))
            report: planning.Report = channel.receive(seconds)
            return report
        return None

    others = [each for each in range(len(switchboard.roster)) if each not in lost]
    with concurrent.futures.ThreadPoolExecutor(_MOST_CALLS) as pool:
        reports = {other: each for other, each in zip(others, pool.map(ask, others), strict=True) if each}
    try:
        result = _have_saved(switchboard, rank, channels, reports, seconds)
    except InDoubt as doubt:
        result = Rescued(why=str(doubt))
    except Exception as error:  # The other survivors must hear of it, whatever it is.
        log.ignored()
        result = Rescued(why=f"their save failed with {describe(error)}")
    for other in sorted(channels, key=lambda each: each == rank):  # This rank exits once it has heard.
        with log.suppress(OSError):
            channels[other].send(result)


def _have_saved(
    switchboard: Switchboard,
    rank: int,
    channels: dict[int, Channel],
    reports: dict[int, planning.Report],
    seconds: float,
) -> Rescued:
    shards = [each.shard for each in switchboard.roster]
    plan = planning.plan(reports, shards)
    log.debug("ranks %s save %s; worked out are %s", plan.team, plan.point, plan.worked_out)
    step = reports[plan.team[0]].marks[plan.point]
    if saved := next(
        (each.saved for each in reports.values() if each.saved and each.saved.step == step), None
    ):
        return Rescued(saved)
    store: Any = None
    if len(plan.team) > 1:
        timeout = datetime.timedelta(seconds=seconds)
        store = torch().distributed.TCPStore(switchboard.host_of(rank), 0, None, True, timeout, False)
    for shard, member in enumerate(plan.team):
        theirs = {each: note for each, note in enumerate(plan.notes) if shards[each] == shard}
        order = Order(
            plan.point,
            len(plan.team),
            store and (rank, store.port),
            theirs,
            plan.notes[0],
            plan.worked_out,
            seconds,
        )
        channels[member].send(order)
    # The first shard's survivor marks the checkpoint, and does so only once all the others have written.
    answers = concurrent.futures.ThreadPoolExecutor(len(plan.team))
    waits = [answers.submit(channels[member].receive, seconds) for member in plan.team]
    for each in concurrent.futures.as_completed(waits):
        result: Rescued | None = each.result()
        if result and (each is waits[0] or not result.checkpoint):
            return result
    raise InDoubt("the survivor that marks the checkpoint did not answer")
