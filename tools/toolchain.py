"""Installs pinned environments into .tools/ and reuses them. Usage: python -m tools.toolchain NAME..."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"


@dataclass(frozen=True)
class Environment:
    conda: tuple[str, ...]
    pip: tuple[str, ...] = ()
    agent: str = ""  # installed without its pins, which would fetch a CUDA build of torch
    reads: tuple[str, ...] = ()  # files whose change makes it stale


# The agent's dependencies, at both ends of what it allows.
_OLDEST = ("fastapi==0.113.0", "psutil==7.2.2", "uvicorn[standard]==0.30.6")
_NEWEST = ("fastapi==0.168.4", "psutil==7.2.2", "uvicorn[standard]==0.58.0")
_NODE = ("etcd=3.4.16", "runc=1.4.1", "cni-plugins=1.3.0", "coredns=1.8.4")
_TRACKERS = ("mlflow-skinny==3.19.0", "tensorboard==2.22.0", "wandb==0.32.0")


def training(python: str, torch: str, agent: str, *pip: str, conda: tuple[str, ...] = ()) -> Environment:
    return Environment(
        (f"python={python}", f"pytorch =={torch}", "numpy", "pip", *conda),
        pip,
        agent,
    )


ENVIRONMENTS = {
    "dev": Environment(
        ("python=3.11", "kubernetes-helm=3.19.0", "kubernetes-client=1.34.3"),
        ("-r", "requirements-dev.txt", "-e", "."),
        reads=("pyproject.toml", "requirements.txt", "requirements-dev.txt"),
    ),
    "node": Environment(("kubernetes-server=1.34.3", "kubernetes-node=1.34.3", *_NODE, "buildah=1.43.0")),
    "node-1.29": Environment(
        ("kubernetes-server=1.29.4", "kubernetes-node=1.29.4", *_NODE, "kubernetes-helm=3.14.4")
    ),
    "node-1.32": Environment(
        ("kubernetes-server=1.32.3", "kubernetes-node=1.32.3", *_NODE, "kubernetes-helm=4.2.0")
    ),
    "shells": Environment(("zsh=5.9", "fish=4.6.0")),
    "fuse": Environment(("libfuse3=3.18.2",)),
    "agent": training("3.11", "2.8.0 cpu_generic*", "1.1.2", *_NEWEST),
    "frameworks": training(
        *("3.11", "2.8.0 cpu_generic*", "1.1.2", *_NEWEST),
        *("lightning==2.6.6", "transformers[torch]==5.27.1", "torchdata==0.11.0"),
    ),
    # The same, with the libraries that scripts add to them.
    "fine-tuning": training(
        *("3.11", "2.8.0 cpu_generic*", "1.1.2", *_NEWEST),
        *("lightning==2.6.6", "transformers[torch]==5.27.1", "trl==1.20.0", "peft==0.22.0"),
        *("datasets==5.2.0", "deepspeed==0.20.3", "evaluate==0.4.6", *_TRACKERS),
    ),
    # The oldest frameworks that the support matrix claims, and the last Transformers 4.
    "frameworks-oldest": training(
        *("3.10", "2.4.0 cpu_generic*", "1.1.2", *_OLDEST),
        *("lightning==2.2.5", "pytorch-lightning==2.2.5", "transformers==4.46.3", "accelerate==1.1.1"),
        *("trl==0.12.2", "peft==0.13.2", "datasets==3.1.0", "setuptools==75.8.0"),
    ),
    # Until 4.57 the Trainer counted a resumed epoch's batches from 0.
    "frameworks-4.56": training(
        *("3.11", "2.8.0 cpu_generic*", "1.1.2", *_NEWEST),
        *("lightning==2.5.5", "pytorch-lightning==2.5.5", "transformers==4.56.2", "accelerate==1.10.1"),
        *("trl==0.23.1", "peft==0.17.1", "datasets==4.1.1", "torchdata==0.11.0"),
    ),
    "frameworks-4": training(
        *("3.11", "2.8.0 cpu_generic*", "1.1.2", *_NEWEST),
        *("lightning==2.5.6", "pytorch-lightning==2.5.6", "transformers==4.57.6", "accelerate==1.12.0"),
        *("trl==0.25.1", "peft==0.18.1", "datasets==4.4.2", "torchdata==0.11.0", "evaluate==0.4.6"),
    ),
    # Accelerate 1.16 would take each CPU rank of DeepSpeed for rank 0.
    "deepspeed": training(
        *("3.11", "2.8.0 cpu_generic*", "1.1.2", *_NEWEST),
        *("transformers==5.27.1", "accelerate==1.12.0", "deepspeed==0.20.3"),
    ),
    "deepspeed-4": training(
        *("3.11", "2.8.0 cpu_generic*", "1.1.2", *_NEWEST),
        *("transformers==4.57.6", "accelerate==1.12.0", "deepspeed==0.18.2"),
    ),
    # LLaMA-Factory's web interface holds FastAPI back.
    "llamafactory": training(
        *("3.11", "2.8.0 cpu_generic*", "1.1.2", "fastapi==0.163.2", *_NEWEST[1:]),
        *("llamafactory==0.9.5", "transformers==5.6.0", "accelerate==1.11.0", "trl==0.24.0", "peft==0.18.1"),
        conda=("torchaudio ==2.8.0 cpu*", "torchvision ==0.23.0 cpu*"),
    ),
    "ms-swift": training(
        *("3.11", "2.8.0 cpu_generic*", "1.1.2", *_NEWEST),
        *("ms-swift==4.6.0", "transformers==5.19.0", "accelerate==1.16.0", "trl==0.29.1", "peft==0.20.0"),
        "msgspec==0.23.0",  # Its GRPO and GKD import this.
    ),
    # For the classification reference of torchvision.
    "vision": training("3.11", "2.8.0 cpu_generic*", "1.1.2", *_NEWEST, conda=("torchvision ==0.23.0 cpu*",)),
    "matrix-first-agent": training("3.10", "2.4.0 cpu_generic*", "1.0.0", *_OLDEST),
    "matrix-oldest": training("3.10", "2.4.0 cpu_generic*", "1.1.2", *_OLDEST),
    "matrix-last-agent": training("3.12", "2.10.0 cpu_generic*", "1.1.3", *_NEWEST),
    "matrix-clashing-torch": training("3.11", "2.12.1 cpu_mkl*", "1.1.2", *_NEWEST),
    # Only PyPI has the newest torch, as a CUDA build of several GB.
    "matrix-newest": Environment(("python=3.12", "pip"), ("torch==2.16.0", "numpy", *_NEWEST), "1.1.2"),
}


@contextmanager
def locked(name: str) -> Iterator[None]:
    TOOLS.mkdir(exist_ok=True)
    with open(TOOLS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name: str, recipe: object, build: Callable[[Path], None]) -> Path:
    """The folder .tools/NAME, built again only when its recipe has changed or it was left half done."""
    folder, stamp = TOOLS / name, TOOLS / f"{name}.done"
    # An environment holds its own real path, so a moved one is stale and one behind a link is not.
    wanted = hashlib.sha256(repr((folder.resolve().parent.parent, recipe)).encode()).hexdigest()
    with locked(name):
        if not (folder.exists() and stamp.exists() and stamp.read_text() == wanted):
            print(f"preparing .tools/{name}", file=sys.stderr, flush=True)
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            stamp.write_text(wanted)
    return folder


def prefix(name: str, environment: Environment | None = None) -> Path:
    """The environment's folder, installed if need be. Others than ours bring their own description."""
    wanted = environment or ENVIRONMENTS[name]
    recipe = (wanted, [(ROOT / file).read_text() for file in wanted.reads])
    return cached(name, recipe, lambda folder: _install(wanted, folder))


def _install(environment: Environment, folder: Path) -> None:
    # In a process of its own: rattler's threads outlive the call and can crash an exiting interpreter.
    conda = [sys.executable, "-m", "tools.toolchain", "--conda", str(folder), *environment.conda]
    subprocess.run(conda, check=True, cwd=ROOT)
    python = str(folder / "bin/python")
    pip = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", python]
    if environment.pip:
        subprocess.run([*pip, *environment.pip], check=True, cwd=ROOT)
    if environment.agent:
        subprocess.run([*pip, "--no-deps", f"hyperpod-elastic-agent=={environment.agent}"], check=True)


async def _conda_install(folder: str, specs: list[str]) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1] == "--conda":
        asyncio.run(_conda_install(sys.argv[2], sys.argv[3:]))
    for wanted_name in sys.argv[1:]:
        prefix(wanted_name)
