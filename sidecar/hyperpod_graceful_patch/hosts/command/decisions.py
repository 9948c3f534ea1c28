"""The command host's decisions. They do no I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...core.attempt import Start
from ...core.outcome import Outcome
from ...core.worker import INTERRUPTED_CODE

TIMED_OUT_CODE = 124

_FIRST_LINK_PORT, _LINK_PORTS = 17100, 900  # They lie below the ephemeral range, and below torch's defaults.
_TIMEOUT = re.compile(r"time ?out|timed out", re.IGNORECASE)
_CONNECTION_LOST = re.compile(
    r"failed to recv|broken pipe|connection (was )?(likely )?(closed|reset)", re.IGNORECASE
)


@dataclass(frozen=True)
class Ending:
    """How the command ended."""

    own_code: int | None  # None if we had to stop it.
    attempt_was_over: bool = False  # Its launcher had already gone on from the latest attempt.
    missed_deadline: bool = False  # It was left to finish, and did not.


def final_outcome(ranks: Outcome, ending: Ending) -> Outcome:
    """`ranks` is what the attempts alone say. Only a command that ran to its end may give exit code 0."""
    code = ending.own_code
    if code is not None:
        if ranks.name not in ("idle", "completed"):
            return Outcome(ranks.name, code, ranks.detail)
        if code:
            return Outcome("failed", code, f"the command exited with code {code}")
        return Outcome("completed", 0, ranks.detail if ranks.name == "completed" else "the command finished")
    if ranks.name == "idle":
        return Outcome("idle", INTERRUPTED_CODE, ranks.detail)
    if ranks.name == "completed":
        name, code = (
            ("timed-out", TIMED_OUT_CODE) if ending.missed_deadline else ("interrupted", INTERRUPTED_CODE)
        )
        return Outcome(name, code, "a training run had finished, but the command had not")
    if ending.attempt_was_over and ranks.name != "interrupted":
        return Outcome(
            "interrupted", INTERRUPTED_CODE, f"training was about to start again, after: {ranks.detail}"
        )
    return ranks


def joins_again(error: str, is_rejoining: bool, follows_failure: bool) -> bool:
    """Whether torchrun starts afresh after that error of its rendezvous, rather than failing.

    A rendezvous whose host leaves or restarts drops its connections. Only a pod that has stayed for a
    replacement waits without limit, since a first start that times out may be a mistake in the job.
    """
    if follows_failure or "RendezvousClosedError" in error:
        return False
    return bool(_CONNECTION_LOST.search(error) or (is_rejoining and _TIMEOUT.search(error)))


def remote_launcher(environ: Mapping[str, str]) -> str | None:
    """The launcher of a rank whose peers may be on machines that we cannot reach."""
    if "RAY_RAYLET_PID" in environ:
        return "Ray"
    for size, local_size in (
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("PMI_SIZE", "MPI_LOCALNRANKS"),
    ):
        if environ.get(size) != environ.get(local_size):
            return "MPI"
    return None


def place(environ: Mapping[str, str], link_port: int | None) -> Start:
    """This node's place in the job, from the variables with which a rank started."""

    def number(*names: str) -> int | None:
        return next((int(environ[name]) for name in names if environ.get(name, "").isdecimal()), None)

    world, local_world, rank = number("WORLD_SIZE"), number("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), number("RANK")
    if world and local_world and rank is not None:
        nodes, node_rank = number("CROSS_SIZE") or world // local_world, number("CROSS_RANK")
        node_rank = rank // local_world if node_rank is None else node_rank
    else:  # The script starts its own ranks or is the only one, so the variables are those of its pod.
        is_pods = "LOCAL_RANK" not in environ or "NODE_RANK" in environ
        nodes = number("NNODES", "NUM_NODES", "PET_NNODES") or (world if is_pods else None) or 1
        node_rank = number("NODE_RANK", "PET_NODE_RANK", "RANK") or 0
    master = environ.get("MASTER_ADDR", "")
    if nodes <= 1 or node_rank >= nodes or not master:
        return Start()
    # Two jobs on one machine have different ports for torch, and so get different ones for the link.
    port = link_port or _FIRST_LINK_PORT + (number("MASTER_PORT") or 0) % _LINK_PORTS
    return Start(0, nodes, node_rank, master, port)
