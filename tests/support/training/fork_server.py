"""Imports frameworks once, and forks a rank for each line of its input. Usage: fork_server.py MODULE..."""

import atexit
import contextlib
import importlib
import json
import os
import runpy
import sys
import traceback
from pathlib import Path

from hyperpod_graceful_patch import variables
from hyperpod_graceful_patch.rank import restart


def start_again(request, environ):
    """Stands in for exec, which would import the frameworks again. Tests under real launchers use exec."""
    Path(f"{request['exit']}.again").write_text(environ[variables.RESTART])
    os.write(1, b"the script starts again\n")
    os._exit(0)


def run_rank(request):
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.argv = request["argv"]
    restart.note_start()
    os.execve = lambda _path, _words, environ: start_again(request, environ)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        return ending.code or 0
    except BaseException as error:
        sys.last_value, sys.last_traceback = error, error.__traceback__  # as Python does
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
    return 0


with contextlib.redirect_stdout(sys.stderr):  # stdout is for the pids, and DeepSpeed logs as it loads
    for name in sys.argv[1:]:
        importlib.import_module(name)
for line in sys.stdin:
    request = json.loads(line)
    if os.fork() == 0:
        again, is_first = Path(f"{request['exit']}.again"), True
        while is_first or again.exists():
            if not is_first:
                request["env"][variables.RESTART] = again.read_text()
                again.unlink()
            rank = os.fork()
            if rank == 0:
                os._exit(run_rank(request))
            with open(f"{request['exit']}.pid", "a") as file:
                print(rank, file=file)
            if is_first:
                print(rank, flush=True)
            is_first, code = False, os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])
        with open(request["exit"], "w") as file:
            print(code, file=file)
        os._exit(0)
