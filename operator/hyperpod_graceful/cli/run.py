"""`run`: becomes the entrypoint, as in a pod. It imports nothing heavy, so that it starts at once."""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Mapping

import hyperpod_graceful_patch
from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.model.values import quoted, seconds_text
from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.launchers import programs


def main(args: argparse.Namespace) -> int:
    command = launcher(words(args))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    os.execve(command[0], command, environment(args))


def words(args: argparse.Namespace) -> list[str]:
    command: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InputError("no command; give one after --, as in: -- torchrun --nproc_per_node=2 train.py")
    if not os.path.exists("/proc/self/stat"):
        raise InputError("this command needs Linux, with /proc mounted")
    if not shutil.which(command[0]):
        raise InputError(f"cannot run {quoted(command[0])}: not found, or not executable")
    return command


def launcher(command: list[str]) -> list[str]:
    return ["/bin/sh", os.path.join(os.path.dirname(hyperpod_graceful_patch.__file__), "launch.sh"), *command]


def environment(args: argparse.Namespace) -> dict[str, str]:
    environ = with_settings(os.environ, args)
    if not programs.names_agent(words(args)):
        environ[variables.PARENT] = variables.ALWAYS
    environ[variables.PYTHON] = sys.executable
    return environ


def with_settings(given: Mapping[str, str], args: argparse.Namespace) -> dict[str, str]:
    environ = dict(given)
    if args.drain_timeout:
        environ[variables.DRAIN_TIMEOUT] = seconds_text(args.drain_timeout)
    if args.stay_timeout:
        environ[variables.STAY_TIMEOUT] = seconds_text(args.stay_timeout)
    if args.drain_signal:
        environ[variables.DRAIN_SIGNAL] = args.drain_signal
    if args.gang or args.checkpoint:
        environ[variables.GANG] = "true"
    if args.checkpoint is not None:
        environ[variables.CHECKPOINT] = "auto" if args.checkpoint else "off"
    if args.checkpoint_every == "off":
        environ.pop(variables.CHECKPOINT_EVERY, None)
    elif args.checkpoint_every:
        if environ.get(variables.CHECKPOINT) != "auto":
            raise InputError("--checkpoint-every saves nothing unless you also give --checkpoint auto")
        environ[variables.CHECKPOINT_EVERY] = args.checkpoint_every
    if args.checkpoint_on_failure:
        if environ.get(variables.CHECKPOINT) != "auto":
            raise InputError("--checkpoint-on-failure saves nothing unless you also give --checkpoint auto")
        environ[variables.CHECKPOINT_ON_FAILURE] = "true"
    if args.run_id:
        environ[variables.RUN_ID] = args.run_id
    return environ
