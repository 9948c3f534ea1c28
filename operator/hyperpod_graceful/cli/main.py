"""The command line. Commands are imported on demand, so that `run` starts at once."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from hyperpod_graceful.model import values
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.names import NAME


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        code: int = importlib.import_module(args.module).main(args)
        sys.stdout.flush()
    except InputError as error:
        print(f"{NAME}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=NAME, description="Ends HyperPod PyTorch jobs cleanly, truthfully and with their work saved."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, summary: str, module: str = "") -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(module=module or f"hyperpod_graceful.cli.{name}")
        return sub

    _drain_options(command("run", "run COMMAND as the launcher does in a pod"))

    rehearse = command("rehearse", "start a job on this machine, terminate it, and report how it ended")
    rehearse.add_argument(
        "--after", metavar="D", type=_read(values.duration), help="terminate after D (default: at its end)"
    )
    rehearse.add_argument("--stock", action="store_true", help="run the agent without the patch")
    _drain_options(rehearse)

    check = command("check", "find mistakes in job manifests before they cost GPU time")
    check.add_argument("files", metavar="FILE", nargs="+", help="YAML or JSON; - is standard input")
    _output_option(check)

    inject = command("inject", "print a manifest with its jobs' pod templates injected")
    inject.add_argument("file", metavar="FILE", help="YAML or JSON; - is standard input")
    inject.add_argument("--image", metavar="I", help="the sidecar's image")

    status = command("status", "show how each pod of a job is doing, or how it ended")
    status.add_argument("job", metavar="JOB")
    _cluster_options(status, "the job's namespace")
    _output_option(status)

    doctor = command("doctor", "prove that the installation injects, or say why not")
    _cluster_options(doctor, "the namespace to try a pod in")

    command("operator", "run the operator (the chart does)", "hyperpod_graceful.operate")
    command("sidecar", "run the sidecar (an injected pod does)", "hyperpod_graceful_sidecar.main")
    return parser


def _drain_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--drain-timeout", metavar="D", type=_read(values.duration), help="time to checkpoint (default 25s)"
    )
    parser.add_argument(
        "--drain-signal", metavar="S", type=_read(values.signal_name), help="workers get it (default SIGTERM)"
    )
    parser.add_argument("command", metavar="-- COMMAND...", nargs=argparse.REMAINDER)


def _cluster_options(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("-n", "--namespace", metavar="NS", help=f"{meaning} (default: the context's)")
    parser.add_argument("--context", metavar="NAME", help="the kubeconfig context")


def _output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", choices=["text", "json"], default="text")


def _read(reader: Callable[[str], Any]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            return reader(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{values.quoted(text)}: {error}") from None

    return read


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import

        print(NAME, version(NAME))
        parser.exit()
