"""`check` for batch scripts. Where there is a cluster at hand, its settings count too."""

import os
import re
from collections.abc import Iterator

from hyperpod_graceful.manifests.source import Source
from hyperpod_graceful.model.names import Json
from hyperpod_graceful.slurm import journals, lint
from hyperpod_graceful_patch.log import suppress
from hyperpod_graceful_patch.platforms.slurm import journal
from hyperpod_graceful_patch.platforms.slurm.control import Control
from hyperpod_graceful_patch.platforms.slurm.history import History

_RECENT_JOBS = 20


def is_script(source: Source) -> bool:
    if source.name.endswith((".yaml", ".yml", ".json")):
        return False
    has_directive = re.search("^#SBATCH", source.text, re.MULTILINE)
    return bool(has_directive or source.text.startswith("#!") or source.name.endswith((".sbatch", ".slurm")))


def findings(scripts: list[Source]) -> Iterator[Json]:
    control = Control(os.environ)
    saves = _longest_saves() if scripts and control.config else {}
    for source in scripts:
        name = lint.job_name(source.text, source.name)
        site = lint.Site(control.kill_wait, saves.get(name)) if control.config else lint.Site()
        is_plain = source.newline == "\n" and source.encoding == "utf-8"
        for each in lint.check_script(source.text, is_plain, site):
            place = {"file": source.name, "line": each.path[0], "job": name, "path": ""}
            yield place | {"code": each.code, "level": each.level, "cause": each.cause, "fix": each.fix}


def _longest_saves() -> dict[str, float]:
    """By name, for the last job of that name that has saved."""
    found = {}
    for path in list(journals.find(None).values())[-_RECENT_JOBS:]:
        with suppress(OSError):
            history = History.of(journal.entries(path))
            seconds = [each.seconds for start in history.starts for each in start.checkpoints]
            if seconds and history.run:
                found[history.run.name] = max(seconds)
    return found
