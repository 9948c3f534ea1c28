"""Loaded by every Python that has this folder on its path. Below the parent it starts our module, and where
the entrypoint could not start the parent, it does that.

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


def _is_in_other_step() -> bool:
    """Whether an srun that is not ours has brought this Python here, with the variables of our parent."""
    ours = os.environ.get("HYPERPOD_GRACEFUL_SLURM_STEP")
    is_other = ours is not None and os.environ.get("SLURM_STEP_ID", ours) != ours
    if is_other and os.environ.get("SLURM_PROCID") == "0":
        sys.stderr.write("[hyperpod-graceful] not protected: this step got past our srun; running as stock\n")
    return is_other


def _start_below_parent() -> None:
    _replace("PYTHONPATH", _HERE, [])
    if sys.version_info < (3, 10) or _is_in_other_step():
        return
    # By location, because the folder around it may be another environment's site-packages.
    package = sys.modules["hyperpod_graceful_patch"] = type(sys)("hyperpod_graceful_patch")
    package.__path__ = [_PATCH]
    package.__file__ = os.path.join(_PATCH, "__init__.py")
    try:
        for module in ("rank.boot", "launchers.boot"):
            __import__(package.__name__ + "." + module, fromlist=["start"]).start()
    except Exception as error:
        sys.stderr.write("[hyperpod-graceful] the patch cannot load (%r); running as stock\n" % (error,))


def _needs_parent() -> bool:
    """Whether this Python may train, in a container whose entrypoint could not start the parent."""
    if "HYPERPOD_GRACEFUL_RANK_SOCKET" in os.environ or sys.version_info < (3, 10):
        return False
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else os.path.basename(sys.argv[0])
    if os.environ.get("HYPERPOD_GRACEFUL_PARENT") != "always":
        return program == "hyperpodrun" or program.endswith("hyperpod_elastic_agent.run")
    is_pip = program.rstrip("0123456789.") in ("pip", "-mpip")
    return not (is_pip or program in ("", "-", "-c", "venv", "conda"))


def _become_parent() -> None:
    parent = [sys.executable, "-I", "-S", os.path.join(_PATCH, "parent", "main.py"), "inside"]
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
if os.environ.get("HYPERPOD_GRACEFUL_RANK_SOCKET"):
    _start_below_parent()
_run_theirs()
