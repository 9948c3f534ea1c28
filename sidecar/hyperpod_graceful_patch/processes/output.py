"""Keeps a rank's output flowing when the `tee` behind it has died, since a broken pipe would end its save."""

import functools
import os

from .. import console, log
from . import command, proc
from .proc import Process

_taken: set[str] = set()


def take_over_from_dead_readers(process: Process) -> None:
    """From here we copy each of its pipes that nobody reads any more to our own output."""
    me, others = proc.find(os.getpid()), [each for each in command.processes() if each != process]
    read = {each.pipe(0) for each in others} | ({me.pipe(1), me.pipe(2)} if me else set())
    for descriptor in (1, 2):
        if (pipe := process.pipe(descriptor)) and pipe not in read and pipe not in _taken:
            _taken.add(pipe)
            with log.suppress(OSError):
                source = os.open(f"/proc/{process.pid}/fd/{descriptor}", os.O_RDONLY)
                console.start_thread("copying a rank's output", functools.partial(_copy, source, descriptor))


def _copy(source: int, target: int) -> None:
    while data := os.read(source, 65536):
        with log.suppress(OSError):
            os.write(target, data)
    os.close(source)
