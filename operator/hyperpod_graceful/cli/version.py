"""`version`: prints the version of these commands."""

import argparse
from importlib.metadata import version

from hyperpod_graceful.cli.output import print_data
from hyperpod_graceful.model.names import NAME


def main(args: argparse.Namespace) -> int:
    if args.output == "text":
        print(NAME, version(NAME))
    else:
        print_data({"version": version(NAME)}, args.output)
    return 0
