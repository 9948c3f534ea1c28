"""Adapts a framework when the script imports it, or says why it is left alone."""

import importlib
from types import ModuleType

from ...protocol import rank_link
from ..errors import describe
from ..exceptions import tell_agent


def adapt(framework: str, module: ModuleType) -> None:
    """`module` is the one that defines the framework's Trainer."""
    try:
        importlib.import_module(f"{__name__}.{framework}.trainer").adapt(module)
    except Exception as error:
        package = module.__name__.partition(".")[0]
        tell_agent(
            rank_link.StartupWarning(
                f"{package} is left alone, and will not save on preemption: {describe(error)}"
            )
        )
