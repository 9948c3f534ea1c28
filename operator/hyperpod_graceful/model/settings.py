"""From layers of annotations to the settings of one pod."""

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hyperpod_graceful.model import values
from hyperpod_graceful.model.names import INJECTED_LABEL, PREFIX

DEFAULT_GRACE = 30  # Kubernetes' own default
MARGIN = 5  # seconds between our deadline and the kubelet's, to kill, flush and report
DEFAULT_MAX_DRAIN_TIMEOUT = 7200.0

READERS: dict[str, Callable[[str], Any]] = {
    "enabled": values.switch,
    "drain-timeout": values.duration,
    "drain-signal": values.signal_name,
    "gang": values.switch,
    "container": values.container_name,
}

Annotations = Mapping[str, object]


@dataclass(frozen=True)
class Settings:
    enabled: bool = False
    drain_timeout: float | None = None  # None: whatever fits the pod's grace period
    drain_signal: str = "SIGTERM"
    gang: bool = False
    container: str | None = None
    max_drain_timeout: float = DEFAULT_MAX_DRAIN_TIMEOUT

    def timing(self, grace: int | None) -> tuple[float, int]:
        """The drain timeout and the grace period, for a pod that asks for `grace`."""
        grace = DEFAULT_GRACE if grace is None else grace
        if self.drain_timeout is None:
            return min(max(grace - MARGIN, grace / 2), self.max_drain_timeout), grace
        timeout = min(self.drain_timeout, self.max_drain_timeout)
        return timeout, max(grace, math.ceil(timeout) + MARGIN)


@dataclass(frozen=True)
class Problem:
    """An annotation that is ignored, and why."""

    key: str
    unknown_key: bool  # otherwise the value is bad
    message: str


def resolve(layers: Iterable[Annotations], defaults: Settings) -> tuple[Settings, list[str]]:
    """The settings and the warnings. The first layer that has a key decides it, even with a bad value."""
    layers = list(layers)
    chosen: dict[str, Any] = {}
    for name, read in READERS.items():
        found = [layer[PREFIX + name] for layer in layers if PREFIX + name in layer]
        try:
            if found:
                chosen[name.replace("-", "_")] = read(str(found[0]))
        except ValueError:
            continue  # problems() reports it
    settings = replace(defaults, **chosen)
    warnings = [problem.message for layer in layers for problem in problems(layer)]
    if (settings.drain_timeout or 0) > settings.max_drain_timeout:
        limit = values.seconds_text(settings.max_drain_timeout)
        warnings.append(f"{PREFIX}drain-timeout is capped at this cluster's maxDrainTimeout of {limit}s")
    return settings, list(dict.fromkeys(warnings))


def problems(annotations: Annotations) -> Iterator[Problem]:
    for key, value in annotations.items():
        name = key.removeprefix(PREFIX)
        if key.startswith(PREFIX) and name in READERS:
            try:
                READERS[name](str(value))
            except ValueError as error:
                yield Problem(key, False, f"{key}: {values.quoted(value)} is ignored: {error}")
        elif key != INJECTED_LABEL and meant_for_us(key):
            close = difflib.get_close_matches(key.rpartition("/")[2].lower(), READERS, n=1, cutoff=0.5)
            known = f"the keys under {PREFIX} are {', '.join(READERS)}"
            hint = f"did you mean {PREFIX}{close[0]}?" if close else known
            yield Problem(key, True, f"unknown annotation {values.quoted(key)}; {hint}")


def meant_for_us(key: str) -> bool:
    """True for our prefix and for near misses such as hyperpod_graceful/ and hyperpod-graceful.io/."""
    prefix = key.partition("/")[0].lower()
    if "grace" not in prefix and "hyperpod" not in prefix:
        return False  # most keys end here, before the slow comparison below
    ours = PREFIX.rstrip("/")
    return prefix.startswith(ours) or difflib.SequenceMatcher(None, prefix, ours).ratio() >= 0.85
