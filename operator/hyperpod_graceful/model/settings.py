"""From layers of annotations to the settings of one pod."""

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hyperpod_graceful.model import values
from hyperpod_graceful.model.names import INJECTED_LABEL, KIND_NAMES, PREFIX
from hyperpod_graceful_patch.log import suppress
from hyperpod_graceful_patch.variables import DEFAULT_CHECKPOINT_DRAIN_TIMEOUT, DEFAULT_STAY_TIMEOUT

DEFAULT_GRACE = 30  # Kubernetes' own default
MARGIN = 5  # seconds between our deadline and the kubelet's, to kill, flush and report
DEFAULT_MAX_DRAIN_TIMEOUT = 7200.0

READERS: dict[str, Callable[[str], Any]] = {
    "enabled": values.switch,
    "drain-timeout": values.duration,
    "drain-signal": values.signal_name,
    "gang": values.switch,
    "stay-timeout": values.duration,
    "container": values.container_name,
    "checkpoint": values.checkpoint_mode,
    "checkpoint-every": values.checkpoint_interval,
    "checkpoint-on-failure": values.switch,
    "run-id": values.run_id,
    "release-after": values.duration_or_off,
    "kinds": values.kind_names,
}

# Annotations of ours that are not settings.
CHECKPOINT_REQUEST = f"{PREFIX}checkpoint-request"  # `checkpoint JOB` sets it on the job
SAVE_RESULT = f"{PREFIX}save-result"  # the operator sets it on the Event that answers that request
EXPLANATION = f"{PREFIX}explanation"  # the webhook fills it in on a dry run of `doctor`

Annotations = Mapping[str, object]


@dataclass(frozen=True)
class Settings:
    enabled: bool = False
    drain_timeout: float | None = None  # None: whatever fits the pod's grace period
    drain_signal: str = "SIGTERM"
    gang: bool = False
    container: str | None = None
    max_drain_timeout: float = DEFAULT_MAX_DRAIN_TIMEOUT
    checkpoint: bool = False
    run_id: str | None = None  # None: whoever injects the pod supplies one
    release_after: float | None = None
    stay_timeout: float | None = None  # None: the patch's own default
    checkpoint_every: str = "off"  # or "auto", or a number of seconds
    checkpoint_on_failure: bool = False
    kinds: tuple[str, ...] = KIND_NAMES[:1]  # those that a namespace's or the chart's `enabled` means
    gang_implied: bool = field(default=False, compare=False)  # `gang` is on only because `checkpoint` is

    def __post_init__(self) -> None:
        if self.checkpoint and not self.gang:
            object.__setattr__(self, "gang", True)
            object.__setattr__(self, "gang_implied", True)

    @property
    def timer(self) -> str | None:
        """The value of `checkpoint-every`, if it has an effect."""
        return self.checkpoint_every if self.checkpoint and self.checkpoint_every != "off" else None

    @property
    def without_effect(self) -> dict[str, str]:
        """The settings that need `checkpoint`, which is off, each with its warning."""
        given = {
            "checkpoint-every": self.checkpoint_every != "off",
            "checkpoint-on-failure": self.checkpoint_on_failure,
        }
        names = [name for name in given if given[name] and self.enabled and not self.checkpoint]
        return {name: f"{PREFIX}{name} saves nothing unless {PREFIX}checkpoint is auto" for name in names}

    def timing(self, grace: int | None) -> tuple[float, int]:
        """The drain timeout and the grace period, for a pod that asks for `grace`."""
        grace = DEFAULT_GRACE if grace is None else grace
        fitting = max(grace - MARGIN, grace / 2)
        if self.drain_timeout is None and not self.checkpoint:
            return min(fitting, self.max_drain_timeout), grace
        # Turning `checkpoint` on never shortens the drain of a pod with a long grace period.
        timeout = self.drain_timeout or max(DEFAULT_CHECKPOINT_DRAIN_TIMEOUT, fitting)
        timeout = min(timeout, self.max_drain_timeout)
        return timeout, max(grace, math.ceil(timeout) + MARGIN)


@dataclass(frozen=True)
class Problem:
    """An annotation that is ignored, and why."""

    key: str
    unknown_key: bool  # otherwise the value is bad
    message: str


@dataclass(frozen=True)
class Setting:
    """A setting that is in force, as `doctor` shows it and a report stores it."""

    name: str  # the annotation's key, without the prefix
    value: str  # as an annotation would have it; empty if it depends on the pod or the job
    source: str  # "template", "job", "namespace", "chart", "inject", or "checkpoint" if that implies it


def resolve(layers: Iterable[Annotations], defaults: Settings) -> tuple[Settings, list[str]]:
    """The settings and the warnings. The first layer that has a key decides it, even with a bad value."""
    layers = list(layers)
    decided = _decide(layers)
    chosen = {name.replace("-", "_"): value for name, (_, value) in decided.items()}
    chosen.setdefault("gang", defaults.gang and not defaults.gang_implied)
    settings = replace(defaults, **chosen, gang_implied=False)
    warnings = [problem.message for layer in layers for problem in problems(layer)]
    if (settings.drain_timeout or 0) > settings.max_drain_timeout:
        limit = values.seconds_text(settings.max_drain_timeout)
        warnings.append(f"{PREFIX}drain-timeout is capped at this cluster's maxDrainTimeout of {limit}s")
    for name, warning in settings.without_effect.items():
        # A job may turn `checkpoint` off in a namespace that has a timer.
        depths = [decided.get(each, (len(layers),))[0] for each in (name, "checkpoint")]
        warnings += [warning] if depths[0] <= depths[1] else []
    return settings, list(dict.fromkeys(warnings))


def inherited(kind: str, namespace: Annotations, defaults: Settings) -> tuple[Annotations, Settings]:
    """What a job of this kind gets from its namespace and the chart: `enabled` only if `kinds` lists it."""
    if kind in resolve([namespace], defaults)[0].kinds:
        return namespace, defaults
    others = {key: value for key, value in namespace.items() if key != f"{PREFIX}enabled"}
    return others, replace(defaults, enabled=False)


def explain(layers: Mapping[str, Annotations], defaults: Settings) -> list[Setting]:
    """Each setting and where it comes from. `layers` are by name, the one that wins first."""
    settings, _ = resolve(layers.values(), defaults)
    sources = {name: list(layers)[index] for name, (index, _) in _decide(list(layers.values())).items()}
    if settings.gang_implied:
        sources["gang"] = "checkpoint"
    if settings.checkpoint and settings.drain_timeout is None:
        sources["drain-timeout"] = "checkpoint"
    timed = settings.checkpoint or settings.drain_timeout
    texts = {
        "enabled": str(settings.enabled).lower(),
        "drain-timeout": f"{values.seconds_text(settings.timing(None)[0])}s" if timed else "",
        "drain-signal": settings.drain_signal,
        "gang": str(settings.gang).lower(),
        "stay-timeout": f"{values.seconds_text(settings.stay_timeout or DEFAULT_STAY_TIMEOUT)}s",
        "container": settings.container or "",
        "checkpoint": "auto" if settings.checkpoint else "off",
        "checkpoint-every": settings.checkpoint_every
        + ("s" if settings.checkpoint_every[0].isdigit() else ""),
        "checkpoint-on-failure": str(settings.checkpoint_on_failure).lower(),
        "run-id": settings.run_id or "",
        "kinds": ",".join(settings.kinds),
        "release-after": f"{values.seconds_text(settings.release_after)}s"
        if settings.release_after
        else "off",
    }
    return [Setting(name, texts[name], sources.get(name, "chart")) for name in READERS]


def _decide(layers: list[Annotations]) -> dict[str, tuple[int, Any]]:
    """For each setting that a layer decides, that layer's index and the value."""
    decided = {}
    for name, read in READERS.items():
        found = [index for index, layer in enumerate(layers) if PREFIX + name in layer]
        if found:
            with suppress(ValueError):  # `problems` reports a bad value.
                decided[name] = found[0], read(str(layers[found[0]][PREFIX + name]))
    return decided


def problems(annotations: Annotations) -> Iterator[Problem]:
    for key, value in annotations.items():
        name = key.removeprefix(PREFIX)
        if key.startswith(PREFIX) and name in READERS:
            try:
                READERS[name](str(value))
            except ValueError as error:
                yield Problem(key, False, f"{key}: {values.quoted(value)} is ignored: {error}")
        elif key not in (INJECTED_LABEL, CHECKPOINT_REQUEST, EXPLANATION) and meant_for_us(key):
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
