"""Loaded by every Python that has this folder on its path. It starts the patch in the agent, the module
for ranks below a worker or the parent, and the parent itself where the entrypoint could not.

It must cost other processes next to nothing, and must parse on any Python 3.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PATCH = os.path.dirname(_HERE)


def _restore_pythonpath(name: str) -> None:
    # The placeholder stands for the value that we displaced: that file's content, or else nothing.
    placeholder = os.path.join(os.path.dirname(_PATCH), name)
    if placeholder not in sys.path:
        return
    try:
        with open(placeholder) as file:
            recorded = file.read()
    except OSError:
        recorded = ""
    # After `export PYTHONPATH=/x:$PYTHONPATH`, nothing is an empty entry: the working directory.
    extended = os.environ.get("PYTHONPATH") != _HERE + os.pathsep + placeholder
    entries = recorded.split(os.pathsep) if recorded or extended else []
    index = sys.path.index(placeholder)
    sys.path[index : index + 1] = [os.path.abspath(entry) for entry in entries]
    _replace("PYTHONPATH", placeholder, entries)


def _replace(variable: str, old: str, new: "list[str]") -> None:
    entries = os.environ.get(variable, "").split(os.pathsep)
    if old in entries:
        entries = [kept for entry in entries for kept in (new if entry == old else [entry])]
        if entries:
            os.environ[variable] = os.pathsep.join(entries)
        else:
            del os.environ[variable]


def _is_agent() -> bool:
    argv = [str(word) for word in getattr(sys, "argv", None) or [""]]
    if argv[0] == "-m":
        return str(getattr(sys, "orig_argv", argv)[-len(argv)]).endswith("hyperpod_elastic_agent.run")
    return os.path.basename(argv[0]) == "hyperpodrun"


def _load(module: str):  # type: ignore[no-untyped-def]
    if sys.version_info < (3, 10):
        raise RuntimeError("it needs Python 3.10 or newer")
    # By location, because the folder around it may be another environment's site-packages.
    package = sys.modules["hyperpod_graceful_patch"] = type(sys)("hyperpod_graceful_patch")
    package.__path__ = [_PATCH]
    package.__file__ = os.path.join(_PATCH, "__init__.py")
    return __import__(package.__name__ + "." + module, fromlist=["start"])


def _start_patch() -> None:
    import signal

    # Importing the patch takes a moment, and a signal in that moment must not be lost.
    early = []
    numbers = (int(signal.SIGTERM), int(signal.SIGINT))
    before = {n: signal.signal(n, lambda number, _: early.append(number)) for n in numbers}
    # The agent has the environment that it would have had without us.
    _replace("PYTHONPATH", _HERE, [])
    _replace("PATH", os.path.join(_PATCH, "bin"), [])
    _replace("PATH", os.environ.get("HYPERPOD_GRACEFUL_STATE", _PATCH) + "/bin", [])
    for name in os.environ.get("HYPERPOD_GRACEFUL_ADDED", "").split():
        os.environ.pop(name, None)
    try:
        _load("hosts.hyperpod.start").start(before, early)
    except Exception as error:
        sys.stderr.write("[hyperpod-graceful] the patch cannot load (%r); running as stock\n" % (error,))
        for number, handler in before.items():
            signal.signal(number, handler)
        for number in early:
            os.kill(os.getpid(), number)


def _start_in_rank() -> None:
    _replace("PYTHONPATH", _HERE, [])
    try:
        if sys.version_info >= (3, 10):
            _load("rank.boot").start()
            if "HYPERPOD_GRACEFUL_ADDED" in os.environ:
                __import__("hyperpod_graceful_patch.hosts.command.boot", fromlist=["start"]).start()
    except Exception as error:
        sys.stderr.write("[hyperpod-graceful] the module for ranks cannot load (%r)\n" % (error,))


def _needs_parent() -> bool:
    """Whether this Python may train, in a container whose entrypoint we could not wrap."""
    if os.environ.get("HYPERPOD_GRACEFUL_PARENT") != "always" or sys.version_info < (3, 10):
        return False
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else os.path.basename(sys.argv[0])
    is_tool = program in ("", "-", "-c", "venv", "conda") or program.rstrip("0123456789.") in ("pip", "-mpip")
    return not (is_tool or _is_agent() or "HYPERPOD_GRACEFUL_RANK_SOCKET" in os.environ)


def _become_parent() -> None:
    parent = [sys.executable, "-I", "-S", os.path.join(_PATCH, "hosts", "command", "main.py"), "inside"]
    try:
        os.execv(sys.executable, [*parent, sys.executable, *sys.orig_argv[1:]])
    except (OSError, ValueError) as error:
        sys.stderr.write("[hyperpod-graceful] the parent cannot start (%r); running as stock\n" % (error,))


def _run_theirs() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if _needs_parent():
    _become_parent()
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_restore_pythonpath("recorded-pythonpath")
_restore_pythonpath("no-pythonpath")
if _is_agent():
    _start_patch()
elif "HYPERPOD_GRACEFUL_RANK_SOCKET" in os.environ:
    _start_in_rank()
_run_theirs()
