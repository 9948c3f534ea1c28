"""Programs and a root file system from Debian's packages, unpacked into .tools/ and never installed."""

import os
import shutil
import subprocess
from pathlib import Path

from tools.toolchain import cached

_PACKAGES = ("busybox-static", "containerd", "debian-archive-keyring", "mmdebstrap", "netavark", "tini")
_SUITE = "bookworm"
_IN_IMAGES = "python3,python3-venv,libstdc++6,procps,tini"


def available() -> bool:
    return bool(shutil.which("apt-get") and shutil.which("dpkg-deb"))


def programs() -> Path:
    """A folder with containerd, ctr, busybox, mmdebstrap and tini, as this machine's apt offers them."""
    return unpacked("debian", _PACKAGES)


def prometheus() -> Path:
    """A folder with prometheus and promtool."""
    return unpacked("prometheus", ("prometheus",))


def unpacked(name: str, packages: tuple[str, ...]) -> Path:
    """The folder with these packages' programs, under .tools/NAME. Their dependencies are left out."""

    def unpack(folder: Path) -> None:
        (folder / "lists/partial").mkdir(parents=True)
        options = (f"Dir::State::Lists={folder}/lists", f"Dir::Cache={folder}", "APT::Sandbox::User=root")
        apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
        subprocess.run([*apt, "update"], check=False)  # a third party's list may fail; download will tell
        subprocess.run([*apt, "download", *packages], check=True, cwd=folder)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
            package.unlink()
        if (folder / "bin/busybox").exists():
            (folder / "bin/busybox").rename(folder / "usr/bin/busybox")
        shutil.rmtree(folder / "lists")

    return cached(name, packages, unpack) / "usr/bin"


def root_file_system_from_docker() -> Path:
    """The same as root_file_system, for machines that have Docker rather than root and apt."""

    def export(folder: Path) -> None:
        packages = _IN_IMAGES.replace(",", " ")
        recipe = f"FROM debian:{_SUITE}-slim\nRUN apt-get update && apt-get install -y {packages}"
        output = f"--output=type=tar,dest={folder}/root.tar"
        subprocess.run(["docker", "buildx", "build", output, "-"], input=recipe, text=True, check=True)

    return cached("debian-root-docker", (_SUITE, _IN_IMAGES), export) / "root.tar"


def root_file_system() -> Path:
    """A minimal Debian with Python, as a tar file. It stands in for a base image, as none can be pulled."""
    tools = programs()

    def bootstrap(folder: Path) -> None:
        keyring = tools.parent / "share/keyrings/debian-archive-keyring.gpg"
        command = [tools / "mmdebstrap", "--quiet", "--variant=essential", f"--include={_IN_IMAGES}"]
        command += [f"--keyring={keyring}", "--dpkgopt=force-unsafe-io", _SUITE, folder / "root.tar"]
        environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        subprocess.run(
            ["unshare", "--mount", *map(str, command)], check=True, env=environ, stdin=subprocess.DEVNULL
        )

    return cached("debian-root", (_SUITE, _IN_IMAGES), bootstrap) / "root.tar"
