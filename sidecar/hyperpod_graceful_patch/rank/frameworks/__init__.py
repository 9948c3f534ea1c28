"""Adapts a framework when the script imports it, or says why it is left alone."""

from types import ModuleType

from ... import protocol
from ..checkpoints.saving import describe
from ..exceptions import tell_agent


def adapt(name: str, module: ModuleType) -> None:
    """`module` is the one that defines the framework's Trainer."""
    package = name.partition(".")[0]
    try:
        if package == "transformers":
            from .transformers import trainer as transformers_trainer

            transformers_trainer.adapt(module)
        else:
            from .lightning import trainer as lightning_trainer

            lightning_trainer.adapt(module)
    except Exception as error:
        why = describe(error)
        tell_agent(protocol.Risk(f"{package} is left alone, and will not save on preemption: {why}"))
