"""`srun`: starts one step whose tasks each have a parent."""

import argparse
import os
import sys

from hyperpod_graceful.cli import run
from hyperpod_graceful.slurm.submission import real
from hyperpod_graceful_patch.platforms.slurm import script


def main(args: argparse.Namespace) -> int:
    environ = run.with_settings(os.environ, args)
    real("srun", environ)
    os.execve(sys.executable, [sys.executable, "-I", "-S", script.MAIN, "srun", *args.command], environ)
