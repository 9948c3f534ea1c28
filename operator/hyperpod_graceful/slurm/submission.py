"""Submits a script through the real sbatch, whose words and exit code are the user's to see."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO

from hyperpod_graceful.model.errors import InputError
from hyperpod_graceful.slurm import batch_file, wrapper
from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.core.worker import shell_code
from hyperpod_graceful_patch.log import ignored, suppress
from hyperpod_graceful_patch.platforms.slurm import environment, options
from hyperpod_graceful_patch.platforms.slurm.options import Option

MOST_MIB = 64  # Slurm's own limit is 4 MiB, unless a site has raised it.
_STOPPING_SIGNALS = ("TERM", "15", "INT", "2")


@dataclass(frozen=True)
class _Request:
    before: list[str]  # The options.
    options: list[Option]
    script: str | None  # None if there is none that sbatch would take.
    name: str = "sbatch"
    path: str | None = None
    arguments: tuple[str, ...] = ()
    stdin: bytes | None = None  # What we have read of it.


def real(name: str, environ: Mapping[str, str]) -> str:
    if program := environment.real_program(name, environ):
        return program
    raise InputError(f"there is no {name} on PATH; run this on a login node of a Slurm cluster")


def submit(words: list[str], environ: Mapping[str, str], stdout: IO[bytes] | None = None) -> int:
    """`environ` holds our settings."""
    program, stock = real("sbatch", environ), environment.stock(environ)
    request = _read(words, program)
    text = _wrapped(request, environ, os.path.dirname(program))
    if text is None:
        return _run([program, *words], stock, request.stdin, stdout)
    if request.path is None:
        return _run([program, *request.before], stock, text, stdout)
    with _file_beside(request.path, text) as path:
        return _run([program, *request.before, path, *request.arguments], stock, None, stdout)


def _read(words: list[str], program: str) -> _Request:
    found, at = options.read(words, options.SBATCH, program)
    while words[at : at + 1] == [":"]:  # The next component of a heterogeneous job.
        at += 1 + options.read(words[at + 1 :], options.SBATCH, program)[1]
    wrap = options.last(found, "wrap", shortest=2)
    if options.only_prints(found) or (wrap and at < len(words)):
        return _Request(words, found, None)
    if wrap:
        script = None if wrap.value is None else f"#!/bin/sh\n{wrap.value}\n"
        return _Request(options.without(words, found, "wrap", shortest=2), found, script, "wrap")
    if at == len(words):
        data = _limited(sys.stdin.buffer, "standard input")
        return _Request(words, found, os.fsdecode(data), stdin=data)
    path, *arguments = words[at:]
    # Like sbatch, we look in the working directory and then on PATH.
    for candidate in [path, *(os.path.join(each, path) for each in os.get_exec_path() if "/" not in path)]:
        with suppress(OSError), open(candidate, "rb") as file:
            text = os.fsdecode(_limited(file, path))
            return _Request(words[:at], found, text, os.path.basename(path), candidate, tuple(arguments))
    return _Request(words, found, None)


def _limited(file: IO[bytes], name: str) -> bytes:
    if len(data := file.read((MOST_MIB << 20) + 1)) > MOST_MIB << 20:
        raise InputError(f"{name} is larger than {MOST_MIB} MiB, so it is no batch script")
    return data


def _wrapped(request: _Request, environ: Mapping[str, str], slurm_bin: str) -> bytes | None:
    """None for a script that sbatch will refuse. It then sees the script itself, and names the right line."""
    script = request.script or ""
    if not script.startswith("#!") or "\0" in script or "\r\n" in script:
        return None
    try:
        found = [option for _, option in batch_file.directives(script)]
    except ValueError:
        ignored()
        return None
    if given := environ.get("SBATCH_SIGNAL"):
        found.append(Option("--signal", given, range(0)))
    token = os.urandom(16).hex()
    values = {variables.RUN_ID: token, **environment.settings(environ)}
    values |= {variables.JOB: token, variables.SLURM_BIN: os.path.abspath(slurm_bin)}
    warning = batch_file.warning_signal([*found, *request.options])
    if warning and warning[0] in _STOPPING_SIGNALS:
        values[variables.WARNING_SECONDS] = str(warning[1])
    return os.fsencode(wrapper.wrap(script, request.name, sys.executable, values))


@contextlib.contextmanager
def _file_beside(script: str, text: bytes) -> Iterator[str]:
    """Scripts find their own folder through the `Command` that scontrol shows."""
    folder = os.path.dirname(os.path.abspath(script))
    with contextlib.ExitStack() as stack:
        for each in (folder, None):
            try:
                file = stack.enter_context(
                    tempfile.NamedTemporaryFile(buffering=0, prefix=".sbatch-", dir=each)
                )
                if file.write(text) == len(text):
                    break
            except OSError:
                ignored()
        else:
            raise InputError(f"cannot write a temporary file, in {folder} or in $TMPDIR")
        yield file.name


def _run(words: list[str], environ: Mapping[str, str], stdin: bytes | None, stdout: IO[bytes] | None) -> int:
    pipe = None if stdin is None else subprocess.PIPE
    named = ["sbatch", *words[1:]]  # Its errors begin with that name.
    child = subprocess.Popen(
        named, executable=words[0], env=environ, stdin=pipe, stdout=stdout, close_fds=False
    )
    with child:
        for number in (signal.SIGTERM, signal.SIGHUP):  # `sbatch --wait` can last, and our file is to go.
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: child.send_signal(number))
        child.communicate(stdin)
    return shell_code(child.returncode)
