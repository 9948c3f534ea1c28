"""The start of a training loop: all ranks choose the same checkpoint, or none does."""

import contextlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from ... import codec, protocol
from ..member import NO_LINK, Exchange, Member
from . import markers, volumes
from .store import Store

_ARRIVAL_PATIENCE = 1800.0  # as long as torch lets a rank be late for a collective
_VISIBLE_WITHIN = 3.0  # a network file system may remember for a moment that a file was not there
_SEES_ALL, _NO_PROBE, _NO_CHECKPOINT = "", "no probe", "no checkpoint"


@dataclass(frozen=True)
class Choice:
    """What rank 0 tells the others."""

    probe: str | None = None  # a file that it has just made in the output folder
    path: str | None = None
    step: int = 0
    world: int = 0
    pending: tuple[str, ...] = ()


def choose(member: Member, store: Store | None, name: str, output: Path, subfolder: str) -> Choice | None:
    """The checkpoint to resume from. Also warns of an output folder that would not keep the next one."""
    if where := volumes.why_it_dies_with_the_pod(output):
        member.send(protocol.Risk(f"the output folder {output} is {where}, so it dies with the pod"))
    with member.rounds(name, 3) as exchange, contextlib.ExitStack() as cleanup:
        # The probe is made only once all are here, so that a rank that is killed is unlikely to leave it.
        if exchange("", _ARRIVAL_PATIENCE) != ("",):
            return _without_peers(member)
        offer = json.dumps(codec.to_json(_look(member, store, output, subfolder, cleanup))) if store else ""
        offers = [each for each in exchange(offer, _ARRIVAL_PATIENCE) or () if each]
        if len(offers) != 1 or not offers[0].startswith("{"):
            return _without_peers(member)
        choice = codec.decode(Choice, offers[0])
        agreed = _all_see(member, exchange, choice, output)
    if not (agreed and choice.path):
        return None
    resized = f"; it was saved by {choice.world} ranks, and there are now {member.world}"
    text = f"resuming from step {choice.step}: {choice.path}{resized if choice.world != member.world else ''}"
    member.send(protocol.Say(text))
    member.announce("training", choice.step)
    return choice


def advice_on_failure(choice: Choice, world: int) -> str:
    """For a loop that raised before its first step."""
    advice = "set another run-id to start without it"
    if choice.world != world:  # DeepSpeed's ZeRO, for one, loads only on as many ranks as saved
        advice = f"go back to {choice.world} ranks, which saved it, or {advice}"
    return f"no step finished after resuming from {choice.path}; if that checkpoint is the cause, {advice}"


def _look(
    member: Member, store: Store, output: Path, subfolder: str, cleanup: contextlib.ExitStack
) -> Choice:
    probe, name = output / f".hyperpod-graceful-{os.urandom(8).hex()}", None
    try:
        output.mkdir(parents=True, exist_ok=True)
        probe.touch()
        cleanup.callback(probe.unlink, missing_ok=True)
        name = probe.name
    except OSError as error:
        member.send(protocol.Risk(f"the output folder {output} cannot be written ({error.strerror})"))
    if found := store.newest(output, subfolder):
        folder, marker = found
        return Choice(name, str(markers.content(folder, marker)), marker.step, marker.world, marker.pending)
    return Choice(name)


def _all_see(member: Member, exchange: Exchange, choice: Choice, output: Path) -> bool:
    seen = _SEES_ALL
    if choice.path and not _appears(Path(choice.path)):
        seen = _NO_CHECKPOINT
    elif choice.probe and not _appears(output / choice.probe):
        seen = _NO_PROBE
    answers = exchange(seen, _ARRIVAL_PATIENCE)
    if answers is None or not {*answers} <= {_SEES_ALL, _NO_PROBE, _NO_CHECKPOINT}:
        _without_peers(member)
        return False
    if member.rank == 0 and answers != (_SEES_ALL,):
        member.send(protocol.Risk(f"the ranks do not all share the output folder {output}"))
        if _NO_CHECKPOINT in answers:
            member.send(protocol.Say(f"not resuming from {choice.path}: not every rank can see it"))
    return _NO_CHECKPOINT not in answers


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _VISIBLE_WITHIN
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def _without_peers(member: Member) -> Choice | None:
    if not member.stopping:
        member.send(
            protocol.Risk(f"{member.broken or NO_LINK}, so the script's own choice of checkpoint holds")
        )
    return None
