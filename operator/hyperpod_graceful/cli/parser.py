"""Every command and flag. Each command is the `main(args)` of the module with its name."""

import argparse
from collections.abc import Callable
from typing import Any

from hyperpod_graceful.model import values
from hyperpod_graceful.model.names import NAME

AddCommand = Callable[..., argparse.ArgumentParser]


def parse(words: list[str]) -> argparse.Namespace:
    if words[:1] in (["sbatch"], ["srun"]):
        ours = _count_ours(words)
        args = build_parser().parse_args(words[:ours])
        args.command = words[ours + (words[ours : ours + 1] == ["--"]) :]
        return args
    # Declaring the other commands would add milliseconds to the start of `run`.
    return build_parser(only_local=words[:1] == ["run"]).parse_args(words)


def _count_ours(words: list[str]) -> int:
    """Slurm's arguments begin at the first word that is no option of ours."""
    parser, at = argparse.ArgumentParser(), 1
    actions = {name: each for each in _launch_options(parser, "") for name in each.option_strings}
    while at < len(words) and (action := actions.get(words[at].partition("=")[0])):
        at += 1 if action.nargs == 0 or "=" in words[at] else 2
    return at + (words[at : at + 1] in (["-h"], ["--help"]))


def build_parser(only_local: bool = False, file_completion: object = None) -> argparse.ArgumentParser:
    """`completion` passes in shtab's mark for file names, since importing shtab here would slow `run`."""
    parser = argparse.ArgumentParser(
        prog=NAME, description="Ends HyperPod PyTorch jobs cleanly, truthfully and with their work saved."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    _cluster_options(parser, default=None)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, summary: str, module: str = "") -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(module=module or f"hyperpod_graceful.cli.{name}")
        return sub

    _local_commands(command)
    if not only_local:
        _slurm_commands(command)
        _manifest_commands(command, file_completion)
        _cluster_commands(command)
        _other_commands(command)
    return parser


def _local_commands(command: AddCommand) -> None:
    _launch_options(command("run", "run COMMAND as the launcher does in a pod"))

    rehearse = command("rehearse", "start a job on this machine, terminate it, and report how it ended")
    add = rehearse.add_argument
    add("--after", **_DURATION, help="terminate D after its ranks start (default: at its end)")
    add("--stock", action="store_true", help="run the command without the patch")
    add("--resume", action="store_true", help="start it again, and report the steps lost")
    add("--nodes", **_count(64), default=1, help="run N nodes here, and evict one; implies --resume")
    add("--compare", action="store_true", help="compare a resumed run with an undisturbed one, step by step")
    add("--kill-rank", **_count(10**6, least=0), help="kill rank N, and resume from the survivors' save")
    add(
        "--at-step",
        **_count(10**9),
        help="the step to save and resume, or to kill the rank after (default 5)",
    )
    add("--steps", **_count(10**6, "K"), help="with --compare, how many steps to compare (default 10)")
    _output_option(rehearse)
    _launch_options(rehearse)


def _slurm_commands(command: AddCommand) -> None:
    sbatch = command("sbatch", "submit a Slurm job that outlives time limits and preemptions")
    _launch_options(sbatch, "[--] SBATCH_ARGUMENTS...", default="auto", stay="2m")
    srun = command("srun", "run one Slurm step, and drain it when its job must stop")
    _launch_options(srun, "[--] SRUN_ARGUMENTS...", stay="2m")


def _manifest_commands(command: AddCommand, file_completion: object) -> None:
    def file_argument(sub: argparse.ArgumentParser, name: str, kinds: str, **options: Any) -> None:
        argument: Any = sub.add_argument(name, metavar="FILE", help=f"{kinds}; - is stdin", **options)
        argument.complete = file_completion

    check = command("check", "find mistakes in job manifests and batch scripts before they cost GPU time")
    file_argument(check, "files", "YAML, JSON or a batch script", nargs="+")
    _output_option(check)

    inject = command("inject", "print a manifest with its jobs' pod templates injected")
    file_argument(inject, "file", "YAML or JSON")
    inject.add_argument("--image", metavar="I", help="the sidecar's image")
    inject.add_argument("-o", "--output", choices=["json", "yaml"], help="default: the file's own format")
    _namespace_option(inject, argparse.SUPPRESS, "of jobs that name none, for their default run-id")


def _cluster_commands(command: AddCommand) -> None:
    status = command("status", "list jobs, or show how one is doing and why it ended")
    status.add_argument("job", metavar="JOB", nargs="?", help="without it, jobs are listed, live and past")
    status.add_argument("-A", "--all-namespaces", action="store_true", help="list the jobs of all namespaces")
    status.add_argument("--all-pods", action="store_true", help="read and show every pod of a large job")
    status.add_argument("-w", "--watch", action="store_true", help="print it again whenever it changes")

    wait = command("wait", "wait for a job to end; exit 0 if it completed, and 1 if not")
    wait.add_argument("job", metavar="JOB")
    wait.add_argument("--timeout", **_DURATION, help="exit 124 after D (default: never)")

    checkpoint = command("checkpoint", "have a running job save now, and go on training")
    checkpoint.add_argument("job", metavar="JOB")
    checkpoint.add_argument("--timeout", **_DURATION, default=1800.0, help="exit 124 after D (default 30m)")

    doctor = command("doctor", "prove that the installation injects, or say why not")
    doctor.add_argument("--run", action="store_true", help="also start a small pod, or a small Slurm job")
    doctor.add_argument("--timeout", **_DURATION, default=180.0, help="how long --run waits (default 3m)")

    for name, each in (("status", status), ("doctor", doctor)):
        each.add_argument("--slurm", action="store_true", help="ask Slurm, even if there is a kubeconfig")
        each.set_defaults(slurm_module=f"hyperpod_graceful.cli.slurm_{name}")
    for each in (status, wait, checkpoint, doctor):
        _cluster_options(each, default=argparse.SUPPRESS)  # a default would undo a flag before the command
        _output_option(each)


def _other_commands(command: AddCommand) -> None:
    _output_option(command("version", "print the version"))
    completion = command("completion", "print a shell's completion script")
    completion.add_argument("shell", choices=["bash", "zsh", "fish"])
    command("operator", "run the operator (the chart does)", "hyperpod_graceful.operate")
    command("sidecar", "run the sidecar (an injected pod does)", "hyperpod_graceful_sidecar.main")


def _launch_options(
    parser: argparse.ArgumentParser, rest: str = "-- COMMAND...", default: str = "off", stay: str = "30m"
) -> list[argparse.Action]:
    added = []

    def add(name: str, **options: Any) -> None:
        added.append(parser.add_argument(name, **options))

    add("--drain-timeout", **_DURATION, help="time to checkpoint (default 25s, or 5m with --checkpoint auto)")
    add("--drain-signal", metavar="S", type=_read(values.signal_name), help="for workers (default SIGTERM)")
    add("--gang", action="store_true", help="drain every pod of the job when one is terminated")
    add(
        "--stay-timeout", **_DURATION, help=f"how long to wait for a lost node's replacement (default {stay})"
    )
    add(
        "--checkpoint",
        metavar="auto|off",
        type=_read(values.checkpoint_mode),
        help=f"auto saves and resumes Transformers and Lightning, and implies --gang (default {default})",
    )
    add(
        "--checkpoint-every",
        metavar="D|auto|off",
        type=_read(values.checkpoint_interval),
        help=f"with --checkpoint auto, also save when D has passed since the last save (default {default})",
    )
    add(
        "--checkpoint-on-failure",
        action="store_true",
        help="with --checkpoint auto, the survivors save the last step when a rank or a node dies",
    )
    add("--run-id", metavar="ID", type=_read(values.run_id), help="resume this run (default: a new one)")
    add("command", metavar=rest, nargs=argparse.REMAINDER)
    return added


def _cluster_options(parser: argparse.ArgumentParser, default: str | None) -> None:
    _namespace_option(parser, default, "default: the context's")
    parser.add_argument("--context", metavar="NAME", default=default, help="the kubeconfig context")
    parser.add_argument(
        "--kubeconfig", metavar="FILE", default=default, help="default: $KUBECONFIG, or ~/.kube/config"
    )


def _namespace_option(parser: argparse.ArgumentParser, default: str | None, meaning: str) -> None:
    parser.add_argument("-n", "--namespace", metavar="NS", default=default, help=f"the namespace ({meaning})")


def _output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", choices=["text", "json", "yaml"], default="text")


def _read(reader: Callable[[str], Any]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            return reader(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{values.quoted(text)}: {error}") from None

    return read


def _count(most: int, metavar: str = "N", least: int = 1) -> dict[str, Any]:
    def count(text: str) -> int:
        if not (text.strip().isdecimal() and least <= float(text) <= most):
            raise ValueError(f"expected a whole number from {least} to {most}")
        return int(text)

    return {"metavar": metavar, "type": _read(count)}


_DURATION: dict[str, Any] = {"metavar": "D", "type": _read(values.duration)}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # slow to import

        print(NAME, version(NAME))
        parser.exit()
