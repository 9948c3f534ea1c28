"""The words for a rank or a node that was lost without notice, and for what the survivors made of it."""

from ..protocol.rank_link import Loss, Rescued

# The summaries of a Loss.
DIED, FAILED, FROZEN = "died", "failed", "was frozen"
VANISHED, SILENT = "vanished with its node", "fell silent with its node"


def who(loss: Loss) -> str:
    if not loss.ranks:
        return f"a rank on {loss.pod}"
    others = f" (one of {len(loss.ranks)})" if len(loss.ranks) > 1 else ""
    return f"rank {loss.ranks[0]}{others} on {loss.pod}"


def result(rescue: Rescued) -> str:
    if not (saved := rescue.checkpoint):
        return f"the survivors saved nothing: {rescue.why[:300]}"
    if saved.reason != "failure":
        return f"step {saved.step} was already saved to {saved.path[:300]}"
    spared = f"{saved.seconds_of_work_saved:.1f}s of work"
    return f"the survivors saved step {saved.step} to {saved.path[:300]}, which spared {spared}"


def describe(loss: Loss, rescue: Rescued) -> str:
    return f"{who(loss)} {loss.summary}; {result(rescue)}"
