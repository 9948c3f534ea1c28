"""The test cluster on kind, for machines with Docker."""

import os
import shutil
import subprocess
import tempfile

from tools import debian, images, toolchain


def obstacle():
    """Why this machine cannot run it, or None."""
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        return "no Docker engine answers"
    return None if shutil.which("kind") else "kind is not on PATH"


def run(command, environ):
    name = f"hyperpod-graceful-{os.getpid()}"
    training = images.training(debian.root_file_system_from_docker())
    subprocess.run(["docker", "build", "--tag", images.OURS, toolchain.ROOT], check=True)
    with tempfile.TemporaryDirectory() as state:
        environ = {**environ, "KUBECONFIG": f"{state}/kubeconfig", "KIND_NODE": f"{name}-control-plane"}

        def kind(*words):
            subprocess.run(["kind", *words, "--name", name], check=True, env=environ)

        try:
            kind("create", "cluster", "--wait", "120s")
            kind("load", "docker-image", images.OURS)
            kind("load", "image-archive", training)
            return subprocess.run(command, env=environ).returncode
        finally:
            kind("delete", "cluster")
