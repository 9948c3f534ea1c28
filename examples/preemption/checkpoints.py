"""For a loop that saves by itself. Copy it beside your script, which then runs with or without us."""

import json
import shutil
from pathlib import Path

import torch.distributed as dist

try:
    import hyperpod_graceful_rank as graceful
except ImportError:  # The job runs without hyperpod-graceful, so only its periodic saves protect it.
    graceful = None

_not_ours: set[Path] = set()  # what lay in the folder when training began from step 0


def should_save() -> bool:
    return graceful is not None and graceful.should_save()


def saved(step: int, path: Path) -> None:
    """A file names the newest whole checkpoint, so that it is found with hyperpod-graceful and without."""
    if dist.is_initialized():
        dist.barrier()
    if is_first_rank():
        partial = path.with_name("latest.partial")
        partial.write_text(json.dumps([step, path.name]))
        partial.replace(path.with_name("latest.json"))
    if graceful:
        graceful.saved(step, path)


def latest(folder: Path) -> tuple[int, str] | None:
    found = [graceful.latest(folder)] if graceful else []
    if (folder / "latest.json").exists():
        step, name = json.loads((folder / "latest.json").read_text())
        found.append((step, str(folder / name)) if (folder / name).exists() else None)
    newest = max(filter(None, found), key=lambda each: each[0], default=None)
    if newest is None:
        _not_ours.update(folder.glob("step-*"))
    return newest


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def delete_older(newest: Path) -> None:
    """Keeps one more, since a node that dies now may not have flushed the newest to the volume."""
    if not is_first_rank():
        return
    others = [path for path in newest.parent.glob("step-*") if path != newest and path not in _not_ours]
    for path in sorted(others, key=lambda each: each.stat().st_mtime)[:-1]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
