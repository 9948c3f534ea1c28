"""The frameworks whose training loops we protect. Every rank loads this, so it imports next to nothing.

Each framework is one folder. Its `trainer.adapt` is called when the script imports a module of this table.
A loop of the script's own needs no entry, because the script calls it through rank/public.py.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

# The module that defines a framework's Trainer, and the framework's folder.
FRAMEWORKS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


def adapt(framework: str, module: ModuleType) -> None:
    """Adapts the framework, or says why it is left alone."""
    import importlib

    from ... import log
    from ...protocol import rank_link
    from ..errors import describe
    from ..exceptions import tell_parent

    try:
        importlib.import_module(f"{__name__}.{framework}.trainer").adapt(module)
    except Exception as error:
        log.ignored()
        package = module.__name__.partition(".")[0]
        text = f"{package} is left alone, and will not save on preemption: {describe(error)}"
        tell_parent(rank_link.StartupWarning(text))
