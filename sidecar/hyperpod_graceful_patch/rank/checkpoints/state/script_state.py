"""The attributes of a loop's objects, and which of them a resume puts back.

What the script's own loading has set is left as it is. The rest goes by the Approach, which a witness judges.
"""

from typing import Any

from ..trial import Restored
from . import attributes, objects, plain
from .attributes import Attributes, Changes, Glance, Key
from .libraries import declared

BUDGET = 100_000  # for one attribute; see plain.Encoder

Holders = dict[str, Any]


class ScriptState:
    def __init__(self) -> None:
        self.loaded: set[Key] = set()  # set while the framework loaded its checkpoint
        self.overwritten: set[Key] = set()  # by us, as in going back to the start of an epoch
        self._first = self._undoing = Attributes({}, BUDGET)
        self._started: Glance = {}

    def before_start_up(self, holders: Holders, shared: plain.Shared) -> None:
        self._first = self._undoing = Attributes(holders, BUDGET, shared=shared)

    def after_start_up(self, holders: Holders, resumed: dict[str, Any] | None) -> None:
        self._started = attributes.glance(holders)
        if resumed and "rebound" not in resumed:  # Release 0.3.0 stored the changes since the start-up ended.
            self._undoing = Attributes(holders, BUDGET)

    def capture(self, holders: Holders, shared: plain.Shared, now: Glance) -> dict[str, Any]:
        changes = self._first.changes(holders, shared)
        since = attributes.set_between(self._started, now)
        for path, name in now.keys() - since:
            if attributes.is_text(vars(holders[path])[name]):  # such as this start's temporary folder
                changes.get(path, {}).pop(name, None)
        rebound = [key for key, seen in now.items() if seen[0] != self._started.get(key, (0,))[0]]
        made = [key for key in since if key[1] not in changes.get(key[0], ()) and key in rebound]
        lost = [key for key in self._first.left_out if key in since or _is_iterator(holders, key)]
        return {
            "attributes": {path: each for path, each in changes.items() if each},
            "rebound": rebound,
            "made": [key for key in made if type(vars(holders[key[0]])[key[1]]) not in plain.SCALARS],
            "lost": sorted(".".join(key) for key in lost),
        }

    def choices(
        self, runtime: dict[str, Any], holders: Holders, lacks_hooks: bool
    ) -> dict[Restored, Changes]:
        """What each way of restoring would put back."""
        late = {tuple(key) for key in runtime.get("late", self.loaded)}
        left_alone = self.loaded - late - self.overwritten
        undone = self._undoing.with_undoing(runtime["attributes"], holders)
        lacking = {path for path, name in runtime.get("made", ()) if _value(holders, path, name) is None}
        found: dict[Restored, Changes] = {each: {} for each in Restored}
        for path, changed in undone.items():
            for name, stored in changed.items():
                if (path, name) in left_alone and not plain.has_tensors(stored):
                    continue
                ways = set(Restored)
                if path in holders and _is_scripts(path, holders[path], name):
                    ways -= {Restored.NONE}
                    # A flag such as `hook_installed` may stand for something that this process lacks.
                    if isinstance(stored, bool):
                        ways -= {Restored.NO_FLAGS, *[Restored.SAFE] * (lacks_hooks or path in lacking)}
                for way in ways:
                    found[way].setdefault(path, {})[name] = stored
        return found

    def lost(self, runtime: dict[str, Any]) -> list[str]:
        return sorted(set(runtime["lost"]) - {".".join(key) for key in self.loaded})


def _value(holders: Holders, path: str, name: str) -> Any:
    return getattr(holders.get(path), "__dict__", {}).get(name)


def _is_iterator(holders: Holders, key: Key) -> bool:
    return hasattr(_value(holders, *key), "__next__")


def _is_scripts(path: str, holder: Any, name: str) -> bool:
    """Scripts also keep attributes on a library's trainer."""
    return name not in declared(type(holder)).state and (
        path == "trainer" or not objects.is_librarys_module(holder)
    )
