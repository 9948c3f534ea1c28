"""How a training container ended, and how that is stored in an Event for `status` to read back."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any

from hyperpod_graceful.model.names import PREFIX, Json
from hyperpod_graceful_sidecar.timeline import printable

OUTCOMES = ("completed", "idle", "interrupted", "timed-out", "failed")
UNKNOWN = "unknown"
ANNOTATION = f"{PREFIX}endings"


@dataclass(frozen=True, slots=True)
class Ending:
    id: str  # of the container
    pod: str
    at: float
    outcome: str
    exit: int | None = None
    detail: str = ""
    seconds: float | None = None
    cause: str | None = None
    rank: int | None = None
    attempt: int | None = None
    training: str | None = None

    @property
    def alarming(self) -> bool:
        return self.outcome in ("failed", "timed-out") or (self.outcome == UNKNOWN and self.exit != 0)


def read_ending(pod: str, terminated: Json, at: float) -> Ending:
    """The exit code is the kubelet's. The message is the pod's own word, so each field is checked."""
    identity, code = terminated["containerID"][-12:], terminated.get("exitCode")
    try:
        record = json.loads(terminated.get("message") or "")
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or record.get("outcome") not in OUTCOMES:
        detail = f"the container ended with no outcome record ({terminated.get('reason', 'no reason')})"
        return Ending(identity, pod, at, UNKNOWN, code, detail)
    return Ending(
        *(identity, pod, at, record["outcome"], code),
        detail=_text(record.get("detail")) or "",
        seconds=_number(record.get("seconds")),
        cause=_text(record.get("cause")),
        rank=_number(record.get("rank")),
        attempt=_number(record.get("attempt")),
        training=_text(record.get("training")),
    )


def store(endings: Iterable[Ending]) -> str:
    return json.dumps({"v": 1, "endings": [asdict(ending) for ending in endings]}, separators=(",", ":"))


def stored(event: Json) -> list[Ending]:
    known = {field.name for field in fields(Ending)}
    try:
        rows = json.loads(event["metadata"]["annotations"][ANNOTATION])["endings"]
        return [Ending(**{key: row[key] for key in known & row.keys()}) for row in rows]
    except (ValueError, KeyError, TypeError, AttributeError):
        return []  # some other Event


def _text(value: object) -> str | None:
    return printable(value[:400]) if isinstance(value, str) else None


def _number(value: object) -> Any:
    return value if isinstance(value, int | float) and 0 <= value < 1e9 else None  # NaN fails the bounds too
