"""Slurm and munge from Debian's packages, unpacked into .tools/ with the libraries that they need."""

import os
import subprocess
from pathlib import Path

from tools import debian
from tools.toolchain import cached

# The Debian release that has each. The first is 24.11, as on HyperPod.
SUITES = {"slurm": "trixie", "slurm-22.05": "bookworm"}
ENVIRONMENT = os.environ.get("SLURM_ENVIRONMENT", "slurm")
IS_OLD = ENVIRONMENT == "slurm-22.05"
_PACKAGES = "munge,slurm-client,slurmctld,slurmd"
_CLIENTS = ("salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
_DAEMONS = ("munged", "slurmctld-wlm", "slurmd-wlm", "slurmstepd-wlm")


def root() -> Path:
    """Its bin/ holds the commands, sbin/ the daemons, and plugins/ what both load."""
    suite = SUITES[ENVIRONMENT]
    tools, patchelf = debian.programs(), debian.unpacked("patchelf", ("patchelf",)) / "patchelf"

    def unpack(folder: Path) -> None:
        keyring = tools.parent / "share/keyrings/debian-archive-keyring.gpg"
        options = ["--quiet", "--mode=chrootless", "--variant=extract", f"--include={_PACKAGES}"]
        command = [tools / "mmdebstrap", *options, f"--keyring={keyring}", suite, folder / "debian"]
        subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL)
        usr = folder / "debian/usr"
        (plugins,) = usr.glob("lib/*/slurm-wlm")
        (folder / "plugins").symlink_to(plugins)
        # The programs get that release's C library, and what they start keeps the machine's own.
        interpreter = next(folder.glob(f"debian/**/lib/{plugins.parent.name}/ld-linux-*"))
        path = os.pathsep.join(map(str, (plugins, plugins.parent, interpreter.parent)))
        libraries, loader = ["--force-rpath", "--set-rpath", path], ["--set-interpreter", str(interpreter)]
        subprocess.run([patchelf, *libraries, *plugins.glob("*.so")], check=True)
        for kind, names in (("bin", _CLIENTS), ("sbin", _DAEMONS)):
            (folder / kind).mkdir()
            for name in names:
                program = (usr / kind / name).rename(folder / kind / name.removesuffix("-wlm"))
                subprocess.run([patchelf, *libraries, *loader, program], check=True)

    return cached(ENVIRONMENT, (suite, _PACKAGES, _CLIENTS, _DAEMONS), unpack)
