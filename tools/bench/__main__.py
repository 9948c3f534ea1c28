"""`make bench`: ours against the stock agent and a do-it-yourself trap. ONLY names some of the benchmarks.

A benchmark is a function in the list `ALL` of any module here, and its docstring is its heading.
Those of a module that sets `NEEDS_CLUSTER` run last, inside the sandbox.
"""

import importlib
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable

from tools import bench


def find(needs_cluster: bool) -> dict[str, Callable[[], None]]:
    names = [module.name for module in pkgutil.iter_modules(bench.__path__) if module.name != "__main__"]
    modules = [importlib.import_module(f"{bench.__name__}.{name}") for name in names]
    return {
        benchmark.__name__: benchmark
        for module in modules
        if getattr(module, "NEEDS_CLUSTER", False) == needs_cluster
        for benchmark in getattr(module, "ALL", ())
    }


def main(names: list[str]) -> int:
    local, on_cluster = find(needs_cluster=False), find(needs_cluster=True)
    known = {**local, **on_cluster}
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"no benchmark {unknown[0]}; there are: {' '.join(known)}")
    later = []
    for name in names or list(known):
        if name in on_cluster and "SANDBOX" not in os.environ:
            later.append(name)
        else:
            print(f"\n{name}: {known[name].__doc__}", flush=True)
            known[name]()
    in_sandbox = [sys.executable, "-m", "tools.sandbox", sys.executable, "-m", "tools.bench", *later]
    return subprocess.run(in_sandbox).returncode if later else 0


sys.exit(main(sys.argv[1:]))
