"""Runs actionlint on the GitHub workflows, with shellcheck for their scripts."""

import subprocess
import sys

from tools.toolchain import ROOT, Environment, prefix

if __name__ == "__main__":
    programs = prefix("actionlint", Environment(("actionlint=1.7.12", "shellcheck=0.11.0"))) / "bin"
    workflows = sorted((ROOT / ".github/workflows").glob("*.yml"))
    actionlint = [programs / "actionlint", f"-shellcheck={programs}/shellcheck", *workflows]
    sys.exit(subprocess.run(list(map(str, actionlint))).returncode)
