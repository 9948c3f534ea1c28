"""How a training container ended, and how an Event lists such endings."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, fields

from hyperpod_graceful.model.fields import mapping
from hyperpod_graceful.model.names import PREFIX, Json
from hyperpod_graceful_patch.log import ignored, suppress
from hyperpod_graceful_patch.protocol import codec
from hyperpod_graceful_patch.protocol.records import COMMAND_ENDED, TAG, AttemptReport, Failure, OutcomeRecord

OUTCOMES = ("completed", "idle", "interrupted", "timed-out", "failed")
UNKNOWN = "unknown"
ANNOTATION = f"{PREFIX}endings"

_LONGEST_TEXT = 400
_LAST_LINES = 20


@dataclass(frozen=True, slots=True)
class Ending:
    id: str  # the end of the container's id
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
    # These two go into the report's attempts, and are not stored with the ending.
    report: AttemptReport | None = field(default=None, compare=False, repr=False)
    failure: Failure | None = field(default=None, compare=False, repr=False)  # set if it left no record

    def row(self) -> Json:
        return {name: getattr(self, name) for name in _STORED}

    @property
    def is_bad(self) -> bool:
        return self.outcome in ("failed", "timed-out") or (self.outcome == UNKNOWN and self.exit != 0)


_STORED = [each.name for each in fields(Ending) if each.compare]


def read_ending(pod: str, terminated: Json, at: float) -> Ending:
    """The exit code comes from the kubelet. The message comes from the pod, so each field is checked."""
    identity, code = terminated["containerID"][-12:], terminated.get("exitCode")
    try:
        record = codec.decode(OutcomeRecord, terminated.get("message") or "")
    except ValueError:
        ignored()
        record = OutcomeRecord(UNKNOWN)
    if record.outcome not in OUTCOMES:
        kind, detail, lines = _without_record(terminated)
        failure = Failure(kind, detail, detail, pod, at, 0, lines=lines) if code else None
        return Ending(identity, pod, at, UNKNOWN, code, detail, failure=failure)
    return Ending(
        *(identity, pod, at, record.outcome, code),
        detail=record.detail[:_LONGEST_TEXT],
        seconds=record.seconds if (record.seconds or 0) >= 0 else None,
        cause=record.cause and record.cause[:_LONGEST_TEXT],
        rank=record.rank,
        attempt=record.attempt,
        training=record.training and record.training[:_LONGEST_TEXT],
        report=record.report,
    )


def store(endings: Iterable[Ending]) -> str:
    return json.dumps({"v": 1, "endings": [ending.row() for ending in endings]}, separators=(",", ":"))


def stored(event: Json) -> list[Ending]:
    if text := mapping(event, "metadata", "annotations").get(ANNOTATION):
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            return [
                Ending(**{key: row[key] for key in row.keys() & _STORED})
                for row in json.loads(text)["endings"]
            ]
    return []


def _without_record(terminated: Json) -> tuple[str, str, tuple[str, ...]]:
    """The kind of failure, its detail and its last lines. With no record, the message is the log's tail."""
    lines = [codec.printable(line) for line in (terminated.get("message") or "").splitlines() if line.strip()]
    reason = terminated.get("reason", "no reason")
    if reason == "OOMKilled":
        kind, detail = "oom", "the container ran out of memory and was killed (OOMKilled)"
    elif any(line.startswith(TAG) and COMMAND_ENDED in line for line in lines):
        kind, detail = "command", f"{COMMAND_ENDED} (exit {terminated.get('exitCode')})"
    else:
        kind, detail = "exit", f"the container ended with no outcome record ({reason})"
    return kind, detail, tuple(line for line in lines if not line.startswith(TAG))[-_LAST_LINES:]
