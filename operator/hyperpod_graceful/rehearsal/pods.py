"""The pods of a local job, each with the command and the variables that a cluster would give it."""

import os

from hyperpod_graceful.command_line.programs import AGENT
from hyperpod_graceful.rehearsal.agent_api import free_port
from hyperpod_graceful.rehearsal.node import Node, terminate
from hyperpod_graceful.rehearsal.plan import Plan
from hyperpod_graceful_patch import variables


class Pods:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.nodes: list[Node] = []
        self._agent_port, self._master_port = free_port(), free_port()

    def start(self) -> None:
        for rank in range(self.plan.nodes):
            self.nodes.append(self._start(rank))

    def replace_last(self) -> None:
        self.nodes.pop().close()
        self.nodes.append(self._start(len(self.nodes)))

    def close(self) -> None:
        try:
            terminate(self.nodes, self.plan.grace)
        finally:
            for node in self.nodes:
                node.close()

    def command(self, rank: int) -> list[str]:
        """A direct agent is kept on loopback, and off a port that is in use. Its own options still win."""
        program, *words = self.plan.command
        if os.path.basename(program) != AGENT:
            return self.plan.command
        return [program, f"--server-host=127.0.0.{rank + 1}", f"--server-port={self._agent_port}", *words]

    def _start(self, rank: int) -> Node:
        environ = node_environment(self.plan, rank, self._master_port)
        return Node([*self.plan.entrypoint, *self.command(rank)], environ)


def node_environment(plan: Plan, rank: int, master_port: int) -> dict[str, str]:
    """Several nodes learn their places as a Kubeflow job's pods do, and share out the visible GPUs."""
    if plan.nodes == 1:
        return {"NNODES": "1", **plan.environ}
    place = {"NNODES": plan.nodes, "NODE_RANK": rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": master_port}
    added = {**place, **{f"PET_{name}": value for name, value in place.items()}}
    added |= {"RANK": rank, "WORLD_SIZE": plan.nodes, variables.POD_NAME: f"node-{rank}"}
    gpus = plan.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if share := len(gpus) // plan.nodes:
        added["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[rank * share : (rank + 1) * share])
    return {**plan.environ, **{name: str(value) for name, value in added.items()}}
