"""`make test-matrix`: the tests marked `matrix`, on each combination of versions. ONLY names some."""

import os
import subprocess
import sys

from tools import toolchain

_VERSIONS = """
import platform
from importlib.metadata import version
agent = version("hyperpod-elastic-agent")
print(agent, platform.python_version(), version("torch"), version("uvicorn"), sep=" | ")
"""


def main(names: list[str]) -> int:
    rows, failed = [], False
    for name in names or ["agent", *(name for name in toolchain.ENVIRONMENTS if name.startswith("matrix-"))]:
        python = toolchain.prefix(name) / "bin/python"
        versions = subprocess.run(
            [python, "-c", _VERSIONS], text=True, capture_output=True, check=True
        ).stdout
        pytest = [sys.executable, "-m", "pytest", "-q", "-n", "3", "-m", "matrix", "tests/agent"]
        code = subprocess.run(pytest, env={**os.environ, "AGENT_ENVIRONMENT": name}).returncode
        rows.append(f"| {versions.strip()} | {'FAILED' if code else 'passed'} |")
        failed = failed or code != 0
    print("| Agent | Python | torch | uvicorn | Result |", *rows, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
