"""`completion`: prints a script that completes our commands and flags in a shell."""

import argparse

import shtab

from hyperpod_graceful.cli.parser import build_parser


def main(args: argparse.Namespace) -> int:
    print(shtab.complete(build_parser(file_completion=shtab.FILE), args.shell))
    return 0
