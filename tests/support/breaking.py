"""Runs a training script with one of our own functions broken."""

from tests.support.ranks import SCRIPTS

ERROR = "broken on purpose"
_SCRIPT = """
import glob, runpy, torch
import hyperpod_graceful_patch.rank.checkpoints.{module} as module

working = module.{name}

def broken(*args, **kwargs):
    if {when}:
        raise RuntimeError({error!r})
    return working(*args, **kwargs)

module.{name} = broken
runpy.run_path({script!r}, run_name="__main__")
"""


def with_broken(function, script, folder, when="True"):
    """Returns the script to run. `function` is in `rank.checkpoints`, and `when` may use glob and torch."""
    module, _, name = function.rpartition(".")
    path = folder / "broken.py"
    path.write_text(
        _SCRIPT.format(module=module, name=name, when=when, error=ERROR, script=str(SCRIPTS / script))
    )
    return path
