"""Slurm and munge from Debian's packages, unpacked into .tools/ with the libraries that they need."""

import os
import subprocess
from pathlib import Path

from tools import debian
from tools.toolchain import cached

_SUITE = "trixie"  # It has Slurm 24.11, as HyperPod does.
_PACKAGES = "munge,slurm-client,slurmctld,slurmd"
_CLIENTS = ("salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
_DAEMONS = ("munged", "slurmctld-wlm", "slurmd-wlm", "slurmstepd-wlm")


def root() -> Path:
    """Its bin/ holds the commands, sbin/ the daemons, and plugins/ what both load."""
    tools, patchelf = debian.programs(), debian.unpacked("patchelf", ("patchelf",)) / "patchelf"

    def unpack(folder: Path) -> None:
        keyring = tools.parent / "share/keyrings/debian-archive-keyring.gpg"
        options = ["--quiet", "--mode=chrootless", "--variant=extract", f"--include={_PACKAGES}"]
        command = [tools / "mmdebstrap", *options, f"--keyring={keyring}", _SUITE, folder / "debian"]
        subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL)
        usr = folder / "debian/usr"
        (plugins,) = usr.glob("lib/*/slurm-wlm")
        (folder / "plugins").symlink_to(plugins)
        # The programs get that release's C library, and what they start keeps the machine's own.
        libraries = ["--force-rpath", "--set-rpath", f"{plugins}{os.pathsep}{plugins.parent}"]
        loader = ["--set-interpreter", str(next(plugins.parent.glob("ld-linux-*")))]
        subprocess.run([patchelf, *libraries, *plugins.glob("*.so")], check=True)
        for kind, names in (("bin", _CLIENTS), ("sbin", _DAEMONS)):
            (folder / kind).mkdir()
            for name in names:
                program = (usr / kind / name).rename(folder / kind / name.removesuffix("-wlm"))
                subprocess.run([patchelf, *libraries, *loader, program], check=True)

    return cached("slurm", (_SUITE, _PACKAGES, _CLIENTS, _DAEMONS), unpack)
