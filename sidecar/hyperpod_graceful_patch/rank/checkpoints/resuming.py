"""The start of a training loop: all ranks choose the same checkpoint, or none does."""

import contextlib
import dataclasses
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from ... import waiting
from ...protocol import codec
from ..client import Exchange, RankClient
from ..process_group import collective_timeout
from . import choosing, markers, volumes
from .choosing import Choice, Wishes
from .store import Store

_VISIBLE_WITHIN = 3.0  # a network file system may remember for a moment that a file was not there
_CHECKPOINT_VISIBLE_WITHIN = 65.0  # or for a minute, if the script itself has looked for it too early
_SEES_ALL, _NO_PROBE, _NO_CHECKPOINT = "", "no probe", "no checkpoint"


@dataclass(frozen=True)
class Start:
    choice: Choice = dataclasses.field(default_factory=Choice)
    # After an upgrade a job can have pods of an earlier release, whose ranks check a resume otherwise.
    all_current: bool = False


def agree(
    client: RankClient, store: Store | None, name: str, output: Path, wishes: Wishes, arrival: float
) -> Start | None:
    """None if the ranks have not all come within `arrival` seconds. It also warns of an unfit folder."""
    if where := volumes.why_it_dies_with_the_pod(output):
        client.warn(f"the output folder {output} is {where}, so it dies with the pod")
    # Exchanges are answered in order, so this one has its answer below unless an old rank never joins it.
    roll_call, patience = client.post(f"{name}/witnessed", ""), collective_timeout()
    with client.rounds(name, 3) as exchange, contextlib.ExitStack() as cleanup:
        # The probe is made only once all are here, so that a rank that is killed is unlikely to leave it.
        if exchange("", arrival) != ("",):
            return None
        offer = ""
        if store:
            choice = choosing.choose(client, store, wishes)
            offer = json.dumps(
                codec.to_json(dataclasses.replace(choice, probe=_probe(client, output, cleanup)))
            )
        offers = [each for each in exchange(offer, patience) or () if each]
        if len(offers) != 1 or not offers[0].startswith("{"):
            return None
        choice = codec.decode(Choice, offers[0])
        if (seen := _all_see(client, exchange, choice, output)) is None:
            return None
        choice = choice if seen else Choice()
    if choice.path:
        resized = f"; it was saved by {choice.world} ranks, and there are now {client.world}"
        client.say(
            f"resuming from step {choice.step}: {choice.path}{resized * (choice.world != client.world)}"
        )
    return Start(choice, roll_call == [("",)])


def _probe(client: RankClient, output: Path, cleanup: contextlib.ExitStack) -> str | None:
    probe = output / f".hyperpod-graceful-{os.urandom(8).hex()}"
    try:
        output.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"\n")
    except OSError as error:
        client.warn(f"the output folder {output} cannot be written ({error.strerror})")
        return None
    finally:
        cleanup.callback(markers.remove, output, probe.name)
    return probe.name


def _all_see(client: RankClient, exchange: Exchange, choice: Choice, output: Path) -> bool | None:
    shared = not choice.probe or _appears(output / choice.probe, _VISIBLE_WITHIN)
    seen = _SEES_ALL if shared else _NO_PROBE
    seconds = min(_CHECKPOINT_VISIBLE_WITHIN, collective_timeout() / 2) if shared else 0.0
    if choice.path and not _appears(Path(choice.path), seconds):
        seen = _NO_CHECKPOINT
    answers = exchange(seen, collective_timeout())
    if answers is None or not {*answers} <= {_SEES_ALL, _NO_PROBE, _NO_CHECKPOINT}:
        return None
    if client.rank == 0 and answers != (_SEES_ALL,):
        client.warn(f"the ranks do not all share the output folder {output}")
        if _NO_CHECKPOINT in answers:
            client.say(f"not resuming from {choice.path}: not every rank can see it")
    return _NO_CHECKPOINT not in answers


def _appears(path: Path, seconds: float) -> bool:
    return waiting.until(path.exists, time.monotonic() + seconds, 0.1)
