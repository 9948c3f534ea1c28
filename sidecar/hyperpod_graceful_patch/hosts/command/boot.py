"""Runs at the start of every Python below the parent. It loads the rest only in a launcher."""

from __future__ import annotations

import os
import sys

from ... import variables
from ...imports import AfterImport


def start() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return  # A launcher within a worker is a part of that worker.
    folder = os.getcwd()

    def on_torchrun(api: object) -> None:
        try:
            from .torchrun import hooks

            hooks.install(api, folder)
        except Exception as error:
            text = f"this torchrun is not one that we know ({error!r}), so its ranks must announce themselves"
            sys.stderr.write(f"[hyperpod-graceful] warning: {text}\n")

    AfterImport(
        {"torch.distributed.launcher.api": on_torchrun, "hyperpod_elastic_agent.run": _on_agent}
    ).install()


def _on_agent(_module: object) -> None:
    """A program that imports the agent runs it as stock, and the parent must leave its workers to it."""
    from ...processes.state_folder import StateFolder
    from ...protocol import pod_files

    StateFolder(os.environ.get(variables.STATE)).write(pod_files.STOCK, "a program has imported the agent")
