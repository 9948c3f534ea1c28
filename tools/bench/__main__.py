"""`make bench`: ours against the stock agent and a do-it-yourself trap. ONLY names some of the benchmarks.

A benchmark is a function in the list `ALL` of any module here, and its docstring is its heading.
Those of a module that sets `NEEDS` to "slurm" or "sandbox" run last, inside that tool.
"""

import importlib
import os
import pkgutil
import subprocess
import sys
import traceback
from collections.abc import Callable

from tools import bench

_INSIDE = "BENCH_INSIDE"


def find() -> dict[str, tuple[Callable[[], None], str | None]]:
    names = [module.name for module in pkgutil.iter_modules(bench.__path__) if module.name != "__main__"]
    modules = [importlib.import_module(f"{bench.__name__}.{name}") for name in names]
    return {
        benchmark.__name__: (benchmark, getattr(module, "NEEDS", None))
        for module in modules
        for benchmark in getattr(module, "ALL", ())
    }


def _run(benchmark: Callable[[], None]) -> int:
    """One that fails must not cost the hours of the others."""
    print(f"\n{benchmark.__name__}: {benchmark.__doc__}", flush=True)
    try:
        benchmark()
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0


def main(names: list[str]) -> int:
    known = find()
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"no benchmark {unknown[0]}; there are: {' '.join(known)}")
    inside = "sandbox" if "SANDBOX" in os.environ else os.environ.get(_INSIDE)
    later: dict[str, list[str]] = {}
    codes = [0]
    for name in names or list(known):
        benchmark, tool = known[name]
        if tool and tool != inside:
            later.setdefault(tool, []).append(name)
        else:
            codes.append(_run(benchmark))
    for tool, those in later.items():
        words = [sys.executable, "-m", f"tools.{tool}", sys.executable, "-m", "tools.bench", *those]
        codes.append(subprocess.run(words, env={**os.environ, _INSIDE: tool}).returncode)
    return max(codes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
