"""The entry of the keeper and of our srun: `python -I -S main.py batch|srun WORDS...`."""

import importlib
import os
import sys
from typing import Any

_PATCH = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def _load(name: str) -> Any:
    return importlib.import_module(f"hyperpod_graceful_patch.{name}")


def _main(name: str, words: list[str]) -> int:
    # It is loaded by location, since `-S` leaves site-packages out.
    package = sys.modules["hyperpod_graceful_patch"] = type(sys)("hyperpod_graceful_patch")
    package.__path__ = [_PATCH]
    console, proc, program = map(_load, ("console", "processes.proc", f"platforms.slurm.{name}"))
    console.STREAMS = (2,)  # A script may read what srun prints.
    # Python adds LC_CTYPE to os.environ in the C locale, and the job must not inherit that.
    environ = {name: value for name, value in proc.find(os.getpid()).environment().items() if name}
    code: int = program.main(words, environ)
    return code


if __name__ == "__main__":
    os._exit(_main(sys.argv[1], sys.argv[2:]))
