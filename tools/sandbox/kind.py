"""The test cluster on kind, for machines with Docker."""

import os
import shutil
import subprocess
import tempfile

from tools import debian, images, released, toolchain


def obstacle() -> str | None:
    """Why this machine cannot run it, or None."""
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        return "no Docker engine answers"
    return None if shutil.which("kind") else "kind is not on PATH"


def run(command: list[str], environ: dict[str, str], extras: images.Extras) -> int:
    name = f"hyperpod-graceful-{os.getpid()}"
    root = debian.root_file_system_from_docker()
    archives = [images.training(root), *([images.frameworks(root)] if extras.frameworks else [])]
    sources = {images.OURS: toolchain.ROOT}
    if extras.released:
        sources[images.RELEASED[extras.released]] = released.source(extras.released)
    for tag, source in sources.items():
        subprocess.run(["docker", "build", "--tag", tag, source], check=True)
    with tempfile.TemporaryDirectory() as state:
        environ = {**environ, "KUBECONFIG": f"{state}/kubeconfig", "KIND_NODE": f"{name}-control-plane"}

        def kind(*words: str) -> None:
            subprocess.run(["kind", *words, "--name", name], check=True, env=environ)

        try:
            kind("create", "cluster", "--wait", "120s")
            kind("load", "docker-image", *sources)
            for archive in archives:
                kind("load", "image-archive", str(archive))
            return subprocess.run(command, env=environ).returncode
        finally:
            kind("delete", "cluster")
