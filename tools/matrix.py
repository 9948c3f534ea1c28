"""`make test-matrix`: tests on each combination of versions that we claim. ONLY names some environments."""

import os
import subprocess
import sys
from dataclasses import dataclass

from tools import toolchain

_VERSIONS = """
import platform, sys
from importlib.metadata import version
print(platform.python_version(), *map(version, sys.argv[1:]), sep=" | ")
"""


@dataclass(frozen=True)
class Matrix:
    environments: tuple[str, ...]
    variable: str | None  # names the environment to the tests, unless they name it themselves
    packages: tuple[str, ...]
    tests: tuple[str, ...]


def _named(prefix: str) -> list[str]:
    return [name for name in toolchain.ENVIRONMENTS if name.startswith(prefix)]


MATRICES = (
    Matrix(
        ("agent", *_named("matrix-")),
        "AGENT_ENVIRONMENT",
        ("hyperpod-elastic-agent", "torch", "uvicorn"),
        ("-m", "matrix", "tests/agent"),
    ),
    Matrix(
        tuple(_named("frameworks")),
        "FRAMEWORKS_ENVIRONMENT",
        ("torch", "transformers", "lightning"),
        (
            "-m",
            "long or not long",
            *(f"tests/agent/test_{name}.py" for name in ("transformers", "lightning", "frameworks")),
            *(f"tests/agent/test_{name}.py" for name in ("exact_transformers", "exact_lightning")),
            *(f"tests/agent/test_{name}.py" for name in ("floor", "same_training", "lost_rank")),
        ),
    ),
    Matrix(
        tuple(_named("deepspeed")),
        "DEEPSPEED_ENVIRONMENT",
        ("torch", "transformers", "deepspeed"),
        ("-m", "long", "tests/agent/test_deepspeed.py"),
    ),
    *(
        Matrix(
            (name,),
            None,
            ("torch", "transformers", name),
            ("-m", "long", "-k", keyword, "tests/agent/test_fine_tuners.py"),
        )
        for name, keyword in (("llamafactory", "llamafactory"), ("ms-swift", "swift"))
    ),
)

SLURMS = {"slurm-22.05": {"SLURM_ENVIRONMENT": "slurm-22.05"}, "slurm-cgroup": {"PROCTRACK": "cgroup"}}


def _row(versions: str, command: list[str], variables: dict[str, str]) -> tuple[str, bool]:
    passed = subprocess.run(command, env={**os.environ, **variables}, cwd=toolchain.ROOT).returncode == 0
    return f"| {versions} | {'passed' if passed else 'FAILED'} |", passed


def _python_row(matrix: Matrix, name: str) -> tuple[str, bool]:
    python = toolchain.prefix(name) / "bin/python"
    versions = subprocess.check_output([python, "-c", _VERSIONS, *matrix.packages], text=True).strip()
    pytest = [sys.executable, "-m", "pytest", "-q", "-n", "3", *matrix.tests]
    return _row(versions, pytest, {matrix.variable: name} if matrix.variable else {})


def _cluster_row(name: str) -> tuple[str, bool]:
    pins = (each for each in toolchain.ENVIRONMENTS[name].conda if "server" in each or "helm" in each)
    versions = " | ".join(each.partition("=")[2] for each in pins)
    # With CI, it fails if no cluster can start.
    return _row(versions, ["make", "test-cluster"], {"NODE_ENVIRONMENT": name, "CI": "true"})


def main(names: list[str]) -> int:
    known = [*(name for matrix in MATRICES for name in matrix.environments), *_named("node-"), *SLURMS]
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"no environment {unknown[0]}; there are: {' '.join(known)}")
    wanted = names or known
    results = {
        ("Python", *matrix.packages): [
            _python_row(matrix, name) for name in matrix.environments if name in wanted
        ]
        for matrix in MATRICES
    }
    results["Kubernetes", "Helm"] = [_cluster_row(name) for name in _named("node-") if name in wanted]
    results["Slurm",] = [
        _row(name.partition("-")[2], ["make", "test-slurm"], SLURMS[name])
        for name in SLURMS
        if name in wanted
    ]
    for columns, rows in results.items():
        if rows:
            print(f"\n| {' | '.join(columns)} | Result |", *(row for row, _ in rows), sep="\n")
    return int(not all(passed for rows in results.values() for _, passed in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
