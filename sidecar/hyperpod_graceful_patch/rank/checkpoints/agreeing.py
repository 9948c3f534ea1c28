"""The start of a training loop: all ranks take the checkpoint that rank 0 chooses, or none does."""

import contextlib
import dataclasses
import json
import os
import time
from pathlib import Path

from ... import log, waiting
from ...protocol import codec
from ..client import Exchange, RankClient
from ..process_group import collective_timeout
from . import choosing, markers, volumes
from .choosing import Choice, SearchOptions
from .store import Store

# A network file system remembers for a moment that a file was not there.
_VISIBLE_WITHIN = 3.0
# It remembers that for a minute if the script itself has looked for the checkpoint too early.
_CHECKPOINT_VISIBLE_WITHIN = 65.0
_SEES_ALL, _NO_PROBE, _NO_CHECKPOINT = "", "no probe", "no checkpoint"


def agree(
    client: RankClient, store: Store | None, name: str, output: Path, options: SearchOptions, arrival: float
) -> Choice | None:
    """None if the ranks have not all come within `arrival` seconds. It also warns of an unfit folder."""
    if where := volumes.why_it_dies_with_the_pod(output):
        client.warn(f"the output folder {output} is {where}, so it dies with the pod")
    with client.rounds(name, 3) as exchange, contextlib.ExitStack() as cleanup:
        # The probe is made only once all are here, so that a rank that is killed is unlikely to leave it.
        if exchange("", arrival) != ("",):
            return None
        offer = ""
        if store:
            choice = choosing.choose(client, store, options)
            choice = dataclasses.replace(choice, probe=_probe(client, output, cleanup))
            offer = json.dumps(codec.to_json(choice))
        offers = [each for each in exchange(offer, collective_timeout()) or () if each]
        if len(offers) != 1 or not offers[0].startswith("{"):
            return None
        choice = codec.decode(Choice, offers[0])
        if (seen := _all_see(client, exchange, choice, output)) is None:
            return None
    choice = choice if seen else Choice()
    log.debug("the ranks agree on %s", choice)
    if choice.path:
        resized = f"; it was saved by {choice.world} ranks, and there are now {client.world}"
        client.say(
            f"resuming from step {choice.step}: {choice.path}{resized * (choice.world != client.world)}",
            is_agreed=True,
        )
    return choice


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
