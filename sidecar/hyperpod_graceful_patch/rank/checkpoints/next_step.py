"""Watches one training step, up to its update, and makes a witness of it."""

from collections.abc import Callable
from typing import Any

from ..wrapping import Hooks
from .state import generators, optimizers, tensors
from .state.tensors import torch
from .state.training import TrainingState
from .state.weights import MODEL
from .witness import Witness

_MOMENTS, _HEAD = 4, 256


class NextStep:
    def __init__(
        self, state: TrainingState, then: Callable[[Witness], None], guard: Callable[[], Any]
    ) -> None:
        self.lacks_evaluation = self.lacks_epoch_end = False  # A drain has left these out.
        self.is_after_resume = False
        self._state, self._then, self._guard = state, then, guard
        self._batches: list[str] = []
        self._losses: list[Any] = []
        self._engine, self._has_ended = None, False

    @property
    def has_begun(self) -> bool:
        return bool(self._batches)

    def batch(self, batch: Any) -> None:
        with self._guard():
            self._batches.append(tensors.digest(batch))

    def loss(self, loss: Any) -> None:
        with self._guard():
            self._losses.append(tensors.local(loss).float().sum())

    def watch_backward(self, owner: Any, engine: Any, hooks: Hooks) -> None:
        """`engine` is DeepSpeed's, which keeps the gradients and makes the update by itself."""

        def backward(original: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
            self.loss(loss)
            return original(loss, *args, **kwargs)

        hooks.wrap(owner, "backward", backward)
        if engine:
            self._engine = engine
            hooks.before(
                engine, "step", lambda: self.end() if engine.is_gradient_accumulation_boundary() else None
            )

    def end(self) -> None:
        found, has_ended, self._has_ended = None, self._has_ended, True
        with self._guard():
            found = None if has_ended else self._witness(self._engine)
        if found:
            self._then(found)

    def _witness(self, engine: Any) -> Witness:
        state, found = self._state, self._state.optimizers()
        model = state.parts.roots()[MODEL]
        gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        of_zero = getattr(getattr(engine, "optimizer", None), "averaged_gradients", None) or {}
        for group, shards in of_zero.items():
            gradients |= {f"shard {group}.{at}": each for at, each in enumerate(shards or ())}
        moments = list(optimizers.state(found, {}).items())
        moments = [each for each in moments if not each[0].endswith(".master")][:_MOMENTS]
        # Generators are compared only between a drain that left out an evaluation, and its resume.
        needs_generators = (self.lacks_evaluation or self.is_after_resume) and not self.lacks_epoch_end
        return Witness(
            self._batches,
            tensors.numbers(self._losses),
            _norms(gradients) if gradients or engine is None else None,
            optimizers.rates(found),
            _norms({name: tensors.local(each).flatten()[:_HEAD] for name, each in moments}),
            [*state.structure(), *schedulers(state)],
            [type(each).__name__ for each in found],
            hardware(self._losses),
            self.lacks_evaluation or self.lacks_epoch_end,
            generators.digest() if needs_generators else None,
        )


def schedulers(state: TrainingState) -> list[str]:
    return [f"the scheduler {_kind(each)}" for each in state.parts.schedulers()]


def hardware(losses: list[Any]) -> str | None:
    cpu = f"{torch().backends.cpu.get_cpu_capability()} {torch().get_num_threads()} {torch().__version__}"
    return cpu if all(each.is_cpu for each in losses) else None


def _kind(scheduler: Any) -> str:
    """Names the functions of a LambdaLR too, since no checkpoint holds them and they may have changed."""
    functions = (getattr(each, "func", each) for each in getattr(scheduler, "lr_lambdas", ()))
    return " ".join(
        [type(scheduler).__name__, *sorted({getattr(each, "__qualname__", "") for each in functions})]
    )


def _norms(found: dict[str, Any]) -> dict[str, float]:
    def norm(tensor: Any) -> Any:
        values = tensors.local(tensor.coalesce().values() if tensor.is_sparse else tensor)
        return torch().linalg.vector_norm(values.abs() if values.is_complex() else values.float()).float()

    return dict(zip(found, tensors.numbers(map(norm, found.values())), strict=True))
