"""What decides a training's result. A checkpoint of another recipe is other training, and is left alone."""

import enum
import json
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ... import log
from ..restart import given_variables
from . import markers
from .identity import digest
from .state import objects, tensors

VERSION = 1
_CONFIGURATIONS = (".py", ".yaml", ".yml", ".json", ".toml")
_LARGEST_FILE = 2**20
_MOST_NUMBERS = 200  # The recipe must fit in a marker, whose size has a limit.
_LARGEST_TENSORS, _HEAD = 9, 16


class Kind(enum.Enum):
    """When another value means other training."""

    FIRM = enum.auto()  # always, unless the same command has worked it out anew, as for a resize
    TYPED = enum.auto()  # if the user has given it; a script may also draw it at each start
    OF_SIZE = enum.auto()  # as TYPED, but a resize may change it
    FIRST_WEIGHTS = enum.auto()


Settings = Mapping[str, tuple[Kind, object]]


@dataclass(frozen=True)
class Change:
    """What else is known of two starts."""

    same_job: bool = False
    resized: bool = False
    follows_checkpoint: bool = False  # The script sets itself up from the checkpoint that it resumes.


@dataclass
class Recipe:
    command: str  # a digest of the command line, and of the script and the configuration files in it
    values: dict[str, str] = field(default_factory=dict)
    sources: dict[str, list[str]] = field(default_factory=dict)  # digests of the variables with each value
    kinds: dict[str, Kind] = field(default_factory=dict)  # not stored

    @classmethod
    def of(cls, command: str) -> "Recipe":
        files = [Path(word.rpartition("=")[2]) for word in sys.argv]
        return cls(
            digest(repr([command, *(_text(each) for each in files if each.suffix in _CONFIGURATIONS)]))
        )

    @classmethod
    def load(cls, text: str | None) -> "Recipe | None":
        with log.suppress(ValueError, KeyError, TypeError):
            if text and (stored := json.loads(text))["version"] == VERSION:
                return cls(stored["command"], dict(stored["values"]), dict(stored["sources"]))
        return None

    def stored(self) -> str:
        return json.dumps(
            {"version": VERSION, "command": self.command, "values": self.values, "sources": self.sources}
        )

    def add(self, settings: Settings) -> None:
        for name, (kind, value) in settings.items():
            text = str(getattr(value, "value", value))
            self.kinds[name] = kind
            self.values[name] = text if len(text) <= 60 or kind is Kind.FIRST_WEIGHTS else digest(text)
            if sources := [
                digest(key)[:4] for key, given in given_variables().items() if _is_same(given, text)
            ]:
                self.sources[name] = sources[:4]

    def difference(self, saved: "Recipe", change: Change) -> str | None:
        """The first thing that makes this other training."""
        for name, kind in self.kinds.items():
            was, now = saved.values.get(name), self.values[name]
            if was is None or was == now:
                continue
            # Some variable holds a small number by chance. So a short value counts as typed only if the
            # same variable held the old value too.
            sources = self.sources.get(name, [])
            is_typed = self.command != saved.command or bool(
                sources and (len(now) > 2 or {*sources} & {*saved.sources.get(name, ())})
            )
            if kind is Kind.FIRST_WEIGHTS:
                (was_name, *was_heads), (now_name, *now_heads) = was.split(), now.split()
                is_other = 2 * len({*was_heads} & {*now_heads}) < len({*now_heads})
                if is_other and (is_typed or (was_name != now_name and not change.follows_checkpoint)):
                    return "the model starts from other weights"
            elif kind is Kind.FIRM:
                if is_typed or not (change.same_job or change.resized or change.follows_checkpoint):
                    return f"{name} is {now}, and was {was}"
            elif is_typed and not (change.resized and kind is Kind.OF_SIZE):
                return f"{name} is {now}, and was {was}"
        return None


def of_model(model: Any, when: str = "") -> Settings:
    """A model is known by the first values of its largest tensors. Only half of them need to agree later,
    because a new head is drawn anew at each start.
    """
    sizes = {
        name: getattr(each, "ds_numel", None) or each.numel() for name, each in _parameters(model).items()
    }
    largest = sorted(sizes, key=lambda name: -sizes[name])[:_LARGEST_TENSORS]
    heads = [tensors.local(_parameters(model, name)[name]).flatten()[:_HEAD] for name in largest]
    names = [getattr(getattr(each, "config", None), "_name_or_path", "") for each in model.modules()]
    words = [
        digest(str(next(filter(None, names), ""))),
        *(tensors.digest(each)[:6] for each in heads if (each != each[:1]).any()),
    ]
    return {
        f"the first weights{when}": (Kind.FIRST_WEIGHTS, " ".join(words)),
        f"the number of parameters{when}": (Kind.OF_SIZE, sum(sizes.values())),
    }


def of_numbers(holders: Mapping[str, Any], of_logging: Collection[object]) -> Settings:
    """The numbers that the script has given its own objects, such as the decay of an average."""
    found = {}
    for path, holder in holders.items():
        is_table = isinstance(holder, Mapping)
        if is_table or objects.is_scripts_own(type(holder)):
            for name, value in (holder if is_table else objects.attributes(holder)).items():
                if type(value) in (int, float) and value not in of_logging and not str(name).startswith("_"):
                    found[f"{path}.{name}"[-60:]] = Kind.OF_SIZE, value
    return dict(list(found.items())[:_MOST_NUMBERS])


def _parameters(model: Any, only: str | None = None) -> dict[str, Any]:
    found = {only: model.get_parameter(only)} if only else dict(model.named_parameters())
    return {
        name: each for name, each in found.items() if tensors.is_readable(each) and each.is_floating_point()
    }


def _is_same(given: str, text: str) -> bool:
    try:
        return float(given) == float(text)
    except ValueError:  # Most settings and variables are no numbers.
        return given == text


def _text(path: Path) -> bytes | None:
    with log.suppress(OSError, ValueError):
        return markers.read_file(path, _LARGEST_FILE)
    return None
