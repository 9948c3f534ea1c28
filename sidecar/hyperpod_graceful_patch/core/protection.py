"""Whether a preemption would keep the work, from what the ranks have shown so far."""

from collections.abc import Collection

from ..config import PatchConfig
from ..protocol.rank_link import StartupWarning
from ..protocol.records import Protection

_ADD = "Set hyperpod-graceful/checkpoint: auto"


def in_loop(framework: str, risks: Collection[StartupWarning]) -> Protection:
    return Protection(all(risk.protected for risk in risks), framework, tuple(risk.text for risk in risks))


def outside_loop(
    config: PatchConfig,
    handles: bool,
    imported: Collection[str],
    nodes: int,
    risks: Collection[StartupWarning],
) -> Protection:
    """For ranks that are in no loop of ours, so that only a handler of the script's can save."""
    name, texts = config.drain_signal.name, tuple(risk.text for risk in risks)
    if handles and "lightning" in imported and name == "SIGTERM" and not config.checkpoint:
        why = f"Lightning's own handler for SIGTERM saves nothing, unless the script adds to it. {_ADD}"
        return Protection(False, None, (why, *texts))
    if handles:
        alone = "only a terminated pod's ranks are drained. Set hyperpod-graceful/gang if a save needs all"
        return Protection(True, "handler", (alone, *texts) if nodes > 1 and not config.gang else texts)
    if config.checkpoint:
        own = "a loop of your own can call resumable or should_save"
        advice = f"They are in no Transformers or Lightning loop so far; {own}"
    elif imported:
        advice = _ADD
    else:
        advice = f"Save on {name}. For Transformers or Lightning: {_ADD.lower()}"
    why = f"the ranks have no handler for {name}, so a preemption loses their work. {advice}"
    return Protection(False, None, (why, *texts))


def slow_save(seconds: float, drain_timeout: float) -> StartupWarning | None:
    if seconds <= drain_timeout:
        return None
    return StartupWarning(
        f"a save took longer than the drain's {drain_timeout:g}s. Raise hyperpod-graceful/drain-timeout"
    )
