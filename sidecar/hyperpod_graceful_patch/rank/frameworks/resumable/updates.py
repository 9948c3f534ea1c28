"""Counts a loop's updates, through the hooks that torch calls around every optimizer's step."""

import importlib
from collections.abc import Callable
from typing import Any

from ...checkpoints.state import optimizers
from ...wrapping import Hooks, nothing
from .keywords import Keywords, parameters


class Updates:
    """Several optimizers that step on one batch make one update. With none given, each batch is one."""

    def __init__(self, keywords: Keywords) -> None:
        self.count = 0
        self.is_paused = False  # for steps that are no training, as while a checkpoint is loaded
        self.is_between = False  # An update has been made, and no batch has begun since.
        self.stepped: set[Any] = set()  # the optimizers that have made the last update
        self.before: Callable[[], None] = nothing  # called ahead of each optimizer's step
        self.on_unknown: Callable[[Any], None] = nothing  # gets an optimizer that the script did not give
        self._given = {optimizers.innermost(each) for each in keywords.optimizers.values()}
        self._parameters = {id(each) for each in keywords.model.parameters()}
        self._have_stepped = keywords.have_stepped
        self._stepping: Any = None

    def install(self, hooks: Hooks) -> None:
        module = importlib.import_module("torch.optim.optimizer")
        hooks.enter_context(module.register_optimizer_step_pre_hook(self._before_step))
        hooks.enter_context(module.register_optimizer_step_post_hook(self._after_step))

    def begin_batch(self) -> None:
        self.is_between = False

    def end_batch(self) -> None:
        if not self._given:
            self.before()
            self.count, self.is_between = self.count + 1, True

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if self.is_paused or optimizers.innermost(optimizer) is not optimizer:
            return
        if optimizer in self._given or any(id(each) in self._parameters for each in parameters(optimizer)):
            self._stepping = optimizer
            if self._given:
                self.before()

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if optimizer is not self._stepping:  # The hooks run twice for a step that calls its base class's.
            return
        self._stepping = None
        if optimizer in self._given:
            self._have_stepped.add(optimizer)
        else:
            self.on_unknown(optimizer)
        if self._given:
            if not self.is_between or optimizer in self.stepped:
                self.count, self.stepped = self.count + 1, set()
            self.stepped.add(optimizer)
            self.is_between = True
