"""Questions and answers to fine-tune on. They differ in length, so that batches are padded."""

import random

_ANIMALS = ("otters", "herons", "foxes", "bees", "goats")
_PLACES = ("by the river", "in the old orchard behind the mill", "on the hill", "under a bridge")


def questions(count):
    """Each is a question, its answer and a wrong answer."""
    chance = random.Random(0)
    for _ in range(count):
        first, more, animals = chance.randint(2, 60), chance.randint(2, 9), chance.choice(_ANIMALS)
        question = (
            f"{first} {animals} live {chance.choice(_PLACES)}, and {more} join them. How many are there?"
        )
        yield question, f"There are {first + more} {animals}.", f"There are {first - more} {animals}."
