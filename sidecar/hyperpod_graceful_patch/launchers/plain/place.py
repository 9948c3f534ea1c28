"""Where a rank stands in its job, by the variables with which it started."""

from collections.abc import Mapping

from ... import variables
from ...core.attempt import Start, link_port


def remote_launcher(environ: Mapping[str, str]) -> str | None:
    """The launcher of a rank whose peers may be on machines that we cannot reach."""
    if "RAY_RAYLET_PID" in environ:
        return "Ray"
    for size, local_size in (
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("PMI_SIZE", "MPI_LOCALNRANKS"),
    ):
        if environ.get(size) != environ.get(local_size) and not _is_task(environ):
            return "MPI"
    return None


def is_lone_task(environ: Mapping[str, str], rank: int | None, world: int | None, start: Start) -> bool:
    """Whether Slurm's own srun has given each rank a parent, and `start` does not link them all."""
    place = environ.get("SLURM_PROCID"), environ.get("SLURM_STEP_NUM_TASKS")
    return place == (str(rank), str(world)) and start.nodes != world


def _is_task(environ: Mapping[str, str]) -> bool:
    """`srun --mpi=pmi2` gives MPI's variables to tasks that each have a parent."""
    return variables.TASK in environ and environ.get("PMI_SIZE") == environ.get("SLURM_STEP_NUM_TASKS")


def of_rank(environ: Mapping[str, str], given_port: int | None) -> Start:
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
    return Start(0, nodes, node_rank, master, link_port(given_port, number("MASTER_PORT") or 0))
