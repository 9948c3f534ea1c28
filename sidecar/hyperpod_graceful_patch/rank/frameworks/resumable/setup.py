"""What we read from the objects that a script has given us."""

from ...checkpoints import recipe
from ...checkpoints.recipe import Kind
from ...checkpoints.state import optimizers, weights
from ...checkpoints.state.tensors import torch
from ...checkpoints.state.training import Parts
from .keywords import Keywords


def parts(keywords: Keywords) -> Parts:
    return Parts(
        lambda: {weights.MODEL: keywords.model},
        lambda: list(keywords.optimizers.values()),
        lambda: keywords.schedulers,
        lambda: list(keywords.others.values()),
        keywords.sharded,
    )


def settings(keywords: Keywords) -> recipe.Settings:
    """As the script has made its objects, before a checkpoint is loaded into them."""
    names, seed = [*keywords.modules, *keywords.optimizers, *keywords.others], torch().initial_seed()
    found: dict[str, tuple[Kind, object]] = {
        "the list of keywords": (Kind.FIRM, " ".join(sorted(names))),
        "the seed": (Kind.TYPED, seed if seed < 2**32 else None),  # An unset seed has 64 bits.
    }
    for name, wrapper in keywords.optimizers.items():
        optimizer = optimizers.innermost(wrapper)
        found[name] = Kind.FIRM, type(optimizer).__name__
        for key, value in optimizer.defaults.items():
            if type(value) in (float, tuple):
                found[f"{key} of {name}"] = Kind.FIRM, value
        rates = [group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups]
        found[f"the groups' rates of {name}"] = Kind.OF_SIZE, rates
    # Loading a scheduler would silently put back its old settings, such as the length of its schedule.
    schedules = {n: keywords.state_of(n) for n, each in keywords.others.items() if hasattr(each, "optimizer")}
    return {**found, **recipe.of_model(keywords.model), **recipe.of_numbers(schedules, ())}
