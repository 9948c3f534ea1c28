"""The file that we give sbatch: the script's directives, a line that starts our keeper, and the script."""

import os
import shlex
from collections.abc import Mapping

from hyperpod_graceful.slurm import batch_file
from hyperpod_graceful_patch.platforms.slurm import environment, script
from hyperpod_graceful_patch.protocol.records import TAG


def wrap(text: str, name: str, python: str, variables: Mapping[str, str]) -> str:
    """`name` is what sbatch would call the job. The script's own directives come later, so they win."""
    keeper = shlex.join([python, "-I", "-S", script.MAIN, "batch"])
    why = shlex.quote(f"{TAG} not protected: this node cannot run {python}; running as stock")

    def top(count: int) -> str:
        lines = [
            "#!/bin/bash",
            f"#SBATCH --job-name={batch_file.directive_word(name)} --requeue --open-mode=append",
            *batch_file.header(text),
            f"if {keeper} 2>/dev/null; then",
            f"  {environment.exports(variables)}",
            f'  exec {keeper} "$0" {count} "$@"',
            "fi",
            f"echo {why} >&2",
            script.as_stock(os.fsencode(text), count),
            "exit 127  # The script follows, as it was submitted.",
        ]
        return "\n".join(lines) + "\n"

    return top(top(0).count("\n")) + text
