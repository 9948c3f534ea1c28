"""Counts a container's accelerators. Whole GPUs, MIG slices and Trainium devices all count as GPUs."""

import re
from typing import NamedTuple

from hyperpod_graceful.model.fields import count, mapping

GPU = "nvidia.com/gpu"
NEURON = "aws.amazon.com/neuron"

_RESOURCE = re.compile(
    r"nvidia\.com/(gpu(\.shared)?|mig-[\w.+-]{1,40})|aws\.amazon\.com/neuron(device|core)?"
)


class Gpus(NamedTuple):
    number: int = 0
    resource: str = GPU

    @property
    def one_rank_each(self) -> bool:
        """A whole Trainium device runs a rank on each core, and a manifest does not say how many it has."""
        return self.resource not in (NEURON, f"{NEURON}device")


def gpus_of(container: object) -> Gpus:
    amounts = {**mapping(container, "resources", "requests"), **mapping(container, "resources", "limits")}
    asked = {name: count(amount) or 0 for name, amount in amounts.items() if _RESOURCE.fullmatch(name)}
    return Gpus(sum(asked.values()), max(asked, key=asked.__getitem__, default=GPU))
