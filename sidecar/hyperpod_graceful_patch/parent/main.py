"""The parent's entry: `python -I -S main.py PLACE COMMAND...`. It must parse on any Python 3.

PLACE is "outside" if the command is the container's own, and "inside" if it is one Python of an
entrypoint that we could not wrap. If the parent cannot start, the command runs as stock.
"""

import os
import signal
import sys

_PATCH = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_HANDLED = "TERM INT HUP QUIT USR1 USR2"


def _original_environment() -> "dict[str, str]":
    # Python adds LC_CTYPE to os.environ in the C locale, and the command must not inherit that.
    with open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
        return {name: value for name, equals, value in pairs if name and equals}


def _become(command: "list[str]", environ: "dict[str, str]") -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh"] + command, environ)


def _load(name: str):  # type: ignore[no-untyped-def]
    return __import__("hyperpod_graceful_patch.parent." + name, fromlist=["*"])


def _say_why(error: Exception) -> None:
    why = error if type(error).__name__ == "Unprotected" else "the parent cannot start (%r)" % (error,)
    sys.stderr.write("[hyperpod-graceful] not protected: %s; running as stock\n" % (why,))
    sys.stderr.flush()


def _main(place: str, command: "list[str]") -> None:
    # A signal that comes while the parent loads must wait for its handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [getattr(signal, "SIG" + name) for name in _HANDLED.split()])
    environ = _original_environment()
    if sys.version_info < (3, 10):
        # The command may choose a newer Python, and that one starts the parent.
        _become(["/bin/sh", os.path.join(_PATCH, "parent", "no_python.sh")] + command, environ)
    # It is loaded by location, because the folder around it may be another environment's site-packages.
    package = sys.modules["hyperpod_graceful_patch"] = type(sys)("hyperpod_graceful_patch")
    package.__path__ = [_PATCH]
    try:
        spawner = _load("spawn").Spawner(command, environ, is_inside=place == "inside")
        pid = spawner.spawn()
    except Exception as error:
        _say_why(error)
        environ["HYPERPOD_GRACEFUL_RANK_SOCKET"] = (
            ""  # No Python below is to start a parent, or look for one.
        )
        _become(command, environ)
    try:
        parent = _load("parent").Parent(spawner, pid)
    except Exception as error:
        _say_why(error)
        spawner.exit(spawner.follow_as_stock(pid))
    parent.run()


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2:])
