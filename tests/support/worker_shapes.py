"""The ways in which a worker starts its ranks: the agent's words before the trainer's, and how many ranks."""

from tests.support.agent import PROGRAMS

_ENTRY = str(PROGRAMS / "entry.py")
_TORCHRUN = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2")

WORKER_SHAPES = {
    "direct": ((), 1),
    # The agent logs the command, so what it prints must not appear in it.
    "shell": (("--no-python", "bash", "-c", 'python "$@"; echo went "on"', "-"), 1),
    **{how: ((_ENTRY, how), 1) for how in ("call", "system", "poll", "pipe", "forward")},
    **{how: ((_ENTRY, how), 2) for how in ("fork", "spawn", "forkserver", "mp.spawn")},
    "torchrun": (("--no-python", *_TORCHRUN), 2),
    "entry-then-torchrun": ((_ENTRY, "call", "-m", "torch.distributed.run", *_TORCHRUN[1:]), 2),
}
