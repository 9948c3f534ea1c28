"""Chooses the reports to delete, from their metadata. Does no I/O."""

from collections import defaultdict
from collections.abc import Iterator

from hyperpod_graceful.model.names import Json
from hyperpod_graceful.model.reports import FINISHED_AT, GONE_AT
from hyperpod_graceful_patch.log import suppress


def expired(listed: list[Json], now: float, retention: float, most: int) -> Iterator[Json]:
    """A report expires `retention` after its job's deletion. In a namespace that has more than `most`,
    those of deleted jobs go first and then those of finished ones, the oldest first. Others stay."""
    by_namespace = defaultdict(list)
    for metadata in listed:
        if now - (time_of(metadata, GONE_AT) or now) > retention:
            yield metadata
        else:
            by_namespace[metadata["namespace"]].append(metadata)
    for kept in by_namespace.values():
        ended = [each for each in kept if time_of(each, FINISHED_AT)]
        ended.sort(key=lambda each: (not time_of(each, GONE_AT), time_of(each, FINISHED_AT)))
        yield from ended[: max(len(kept) - most, 0)]


def time_of(metadata: Json, key: str) -> float:
    with suppress(ValueError):
        return float((metadata.get("annotations") or {}).get(key, 0))
    return 0.0
