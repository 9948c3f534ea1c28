"""`sbatch`: submits a batch script so that it outlives time limits and preemptions."""

import argparse
import os

from hyperpod_graceful.cli import run
from hyperpod_graceful.slurm import submission
from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.platforms.slurm import environment


def main(args: argparse.Namespace) -> int:
    environ = dict(os.environ)
    if variables.KEEPER in environ:  # A job that submits another is not that job's run.
        environ = environment.stock(environ)
    if args.checkpoint is None:
        args.checkpoint = True
    if args.checkpoint and args.checkpoint_every is None:
        args.checkpoint_every = "auto"
    return submission.submit(args.command, run.with_settings(environ, args))
