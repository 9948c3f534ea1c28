"""Makes Transformers' handling of its `checkpoint-N` folders safe: which it finds, and which it deletes."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from .... import variables
from ....protocol import codec
from ...checkpoints import markers
from ...checkpoints.identity import digest
from ...checkpoints.store import Save, Store, sync
from ...checkpoints.verdict import current_plan
from ...wrapping import replaced

# Transformers pushes the output folder to its hub, but for names that start with an underscore.
OWN_FOLDER = "_hyperpod-graceful"
_UTILS = "transformers.trainer_utils"
_looked_up: dict[str, str | None] = {}  # what the script has found, and what it would have without us


def adapt() -> None:
    original = sys.modules[_UTILS].get_last_checkpoint
    # The script may have imported the function by name before it imported the Trainer.
    replacement = functools.wraps(original)(lambda folder: _look_up(folder))
    for each in list(sys.modules.values()):
        if type(each) is ModuleType and vars(each).get("get_last_checkpoint") is original:
            vars(each)["get_last_checkpoint"] = replacement


def last_checkpoint(folder: str | Path) -> str | None:
    """As Transformers' get_last_checkpoint, which takes the highest number even if it is half-written."""
    numbered = [name for name in os.listdir(folder) if re.fullmatch(r"checkpoint-\d+", name)]
    paths = [os.path.join(folder, name) for name in sorted(numbered, key=_number, reverse=True)]
    # Many scripts refuse an output folder that is not empty and has no checkpoint, so ours count too.
    ours = Path(folder, OWN_FOLDER, digest(codec.printable(os.environ.get(variables.RUN_ID, ""))))
    paths += sorted(map(str, ours.glob("step-*/checkpoint-*")), key=lambda path: -_number(Path(path).name))
    return next((path for path in paths if _is_usable(Path(path))), None)


def usable(choice: Any, output: Path, say: Callable[[str], None]) -> Any:
    """The script's own `resume_from_checkpoint`, unless that would fail for want of a whole checkpoint."""
    if choice is True:
        return _look_up(output) if output.is_dir() else None
    if not choice:
        return None
    path = Path(os.path.abspath(choice))
    is_in_output = path.parent == output and path.name.startswith("checkpoint-")
    if is_in_output and path.exists() and _is_half_written(path):
        other = last_checkpoint(output)
        say(f"{path} is half-written, so the script's choice becomes {other or 'the beginning'}")
        return other
    return choice


def without_ours(choice: Any) -> Any:
    """What a script that takes the last checkpoint would have found without us."""
    return _looked_up.get(os.path.abspath(choice), choice) if choice else choice


def _look_up(folder: str | Path) -> str | None:
    numbered = sorted(Path(folder).glob("checkpoint-*"), key=lambda path: -_number(path.name))
    whole = ((path, markers.read_if_valid(path)) for path in numbered if _is_usable(path))
    own = next((str(path) for path, marker in whole if not marker or marker.reason == "periodic"), None)
    # The script may set itself up from what it finds. So after a restart that gave our checkpoint up, it
    # must find its own.
    wants_own = own and (plan := current_plan()) and plan.mode in ("scripts", "other", "bad")
    if found := own if wants_own else last_checkpoint(folder):
        _looked_up[os.path.abspath(found)] = own
    return found


class Rotation:
    """`save_total_limit` has rank 0 delete older checkpoints while the others may still be writing."""

    def __init__(self, module: ModuleType, trainer: Any) -> None:
        self._rotate, self._sort = _rotation_functions(module, trainer)
        self._args = trainer.args
        self._postponed: Callable[[], object] | None = None

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        rotate = getattr(*self._rotate)

        def postpone(*args: Any, **kwargs: Any) -> None:
            self._postponed = functools.partial(rotate, *args, **kwargs)

        with replaced(*self._rotate, postpone):
            yield

    def cancel(self) -> None:
        self._postponed = None

    def run(self, store: Store | None, save: Save) -> None:
        rotate, self._postponed = self._postponed, None
        sort = getattr(*self._sort)
        seen: list[Path] = []

        def counted(*args: Any, **kwargs: Any) -> list[str]:
            found = {path: Path(os.path.abspath(path)) for path in sort(*args, **kwargs)}
            paths = [path for path, folder in found.items() if _counts(folder, store, save)]
            seen.extend(found.values())
            if len(paths) > self._args.save_total_limit:
                sync(save.path)
            return paths

        if rotate:
            with replaced(*self._sort, counted):
                rotate()
        for folder in seen:
            if store and not folder.exists():
                store.forget(folder)


def _counts(folder: Path, store: Store | None, save: Save) -> bool:
    """Whether the rotation may see this checkpoint, and so delete it."""
    if folder == save.folder:
        return True
    # The rotation keeps the highest numbers, so another run's checkpoint would cost this run its newest.
    if _number(folder.name) > save.step:
        return False
    if store is None:
        return save.scheduled
    if marker := store.own.get(folder):
        # Our own checkpoints displace none of the script's, and the newest whole one stays in any case.
        return marker.reason == "periodic" and folder != next(reversed(store.own))
    return save.scheduled and not store.is_needed_elsewhere(folder)


def _rotation_functions(module: ModuleType, trainer: Any) -> list[tuple[Any, str]]:
    """Where the function that deletes is, and the one that lists for it."""
    if hasattr(module, "rotate_checkpoints"):
        return [(module, "rotate_checkpoints"), (sys.modules[_UTILS], "sort_checkpoints")]
    return [(trainer, "_rotate_checkpoints"), (trainer, "_sorted_checkpoints")]


def _is_half_written(folder: Path) -> bool:
    marker = markers.read_if_valid(folder)
    if marker and not marker.whole:
        return True
    # The Trainer writes its state last, and enable_jit_checkpoint leaves the other file while it saves.
    return not (folder / "trainer_state.json").exists() or (folder / "checkpoint-is-incomplete.txt").exists()


def _is_usable(folder: Path) -> bool:
    marked = folder.parent if folder.parent.name.startswith("step-") else folder
    marker = markers.read_if_valid(marked)
    is_bad = (marked / markers.BAD).exists() or (marker and not (marker.finite and marker.whole))
    return not (is_bad or _is_half_written(folder))


def _number(name: str) -> int:
    found = re.match(r"checkpoint-(\d+)", name)
    return int(found[1]) if found else -1
