"""The parent's entry: `python -I -S main.py PLACE COMMAND...`. It must parse on any Python 3.

PLACE is "outside" if the command is the container's own, and "inside" if it is one Python of an
entrypoint that we could not wrap. If the parent cannot start, this process becomes the command.
"""

import os
import signal
import sys

_PATCH = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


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


def _remove_temporary_folder() -> None:
    try:
        os.rmdir(os.environ["HYPERPOD_GRACEFUL_TEMPORARY"])
    except (KeyError, OSError):
        return


def _main(place: str, command: "list[str]") -> None:
    # A signal that comes while the parent loads must wait for its handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    environ = _original_environment()
    if sys.version_info < (3, 10):
        _become(command, environ)  # the command may choose a newer Python, and that one starts the parent
    try:
        # By location, because the folder around it may be another environment's site-packages.
        package = sys.modules["hyperpod_graceful_patch"] = type(sys)("hyperpod_graceful_patch")
        package.__path__ = [_PATCH]
        parent = __import__("hyperpod_graceful_patch.hosts.command.parent", fromlist=["Parent"])
        started = parent.Parent(command, environ, is_inside=place == "inside")
    except Exception as error:
        why = error if type(error).__name__ == "Unprotected" else "the parent cannot start (%r)" % (error,)
        sys.stderr.write("[hyperpod-graceful] not protected: %s; running as stock\n" % (why,))
        sys.stderr.flush()
        environ.pop("HYPERPOD_GRACEFUL_PARENT", None)
        _remove_temporary_folder()
        _become(command, environ)
    started.run()


if __name__ == "__main__":
    _main(sys.argv[1], sys.argv[2:])
