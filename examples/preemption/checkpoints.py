"""What the hand-written loops here share. Copy it beside your script, which then runs with or without us."""

import json
import shutil
from pathlib import Path

import torch.distributed as dist

try:
    from hyperpod_graceful_rank import latest, saved, should_save
except ImportError:  # The job runs without hyperpod-graceful, so only its periodic saves protect it.

    def should_save() -> bool:
        return False

    def saved(step: int, path: Path) -> None:
        if dist.is_initialized():
            dist.barrier()
        if is_first_rank():
            partial = path.with_name("latest.partial")
            partial.write_text(json.dumps([step, path.name]))
            partial.replace(path.with_name("latest.json"))

    def latest(folder: Path) -> tuple[int, str] | None:
        if not (folder / "latest.json").exists():
            return None
        step, name = json.loads((folder / "latest.json").read_text())
        return step, str(folder / name)


__all__ = ["delete_older", "is_first_rank", "latest", "saved", "should_save"]


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def delete_older(newest: Path) -> None:
    """Keeps one more, since a node that dies now may not have flushed the newest to the volume."""
    if not is_first_rank():
        return
    others = [path for path in newest.parent.glob("step-*") if path != newest]
    for path in sorted(others, key=lambda each: each.stat().st_mtime)[:-1]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
