"""`make bench`: ours against the stock agent and a do-it-yourself trap. ONLY names some of the benchmarks."""

import os
import subprocess
import sys

from tools.bench import on_cluster, on_machine

LOCAL = {each.__name__: each for each in on_machine.ALL}
CLUSTER = {each.__name__: each for each in on_cluster.ALL}

names = sys.argv[1:] or [*LOCAL, *CLUSTER]
if unknown := [name for name in names if name not in {*LOCAL, *CLUSTER}]:
    sys.exit(f"no benchmark {unknown[0]}; there are: {' '.join([*LOCAL, *CLUSTER])}")
here = {**LOCAL, **(CLUSTER if "SANDBOX" in os.environ else {})}
for name in [name for name in names if name in here]:
    print(f"\n{name}: {here[name].__doc__}", flush=True)
    here[name]()
if rest := [name for name in names if name not in here]:
    sys.exit(
        subprocess.run(
            [sys.executable, "-m", "tools.sandbox", sys.executable, "-m", "tools.bench", *rest]
        ).returncode
    )
