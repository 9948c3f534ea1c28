"""The command line. Commands are imported on demand, so that `run` starts at once."""

import gc
import importlib
import os
import sys
from types import ModuleType

from hyperpod_graceful.cli.parser import parse
from hyperpod_graceful.model.errors import CommandError
from hyperpod_graceful.model.names import NAME
from hyperpod_graceful_patch.log import ignored


def main(argv: list[str] | None = None) -> int:
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        is_slurm = "slurm_module" in args and _load("hyperpod_graceful.cli.platform").means_slurm(args)
        code: int = _load(args.slurm_module if is_slurm else args.module).main(args)
        sys.stdout.flush()
    except CommandError as error:
        ignored()
        print(f"{NAME}: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        ignored()
        return 130
    except BrokenPipeError:  # as under `| head`; without the dup2, Python would complain again as it exits
        ignored()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code


def _load(module: str) -> ModuleType:
    """Objects from an import are never freed, so hiding them from the garbage collector saves time."""
    if module in sys.modules:
        return sys.modules[module]
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
