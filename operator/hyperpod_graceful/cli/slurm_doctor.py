"""`doctor` under Slurm: says whether jobs here can save and go on."""

import argparse

from hyperpod_graceful.cli.output import print_checks, print_data
from hyperpod_graceful.slurm import doctor


def main(args: argparse.Namespace) -> int:
    checks = print_checks(doctor.checks(args.timeout if args.run else None), args.output)
    healthy = all(each["status"] != "fail" for each in checks)
    if args.output != "text":
        print_data({"platform": "slurm", "healthy": healthy, "checks": checks}, args.output)
    return 0 if healthy else 1
