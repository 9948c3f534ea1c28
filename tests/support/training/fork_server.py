"""Imports frameworks once, and forks a rank for each line of its input. Usage: fork_server.py MODULE..."""

import atexit
import contextlib
import importlib
import json
import os
import runpy
import sys
import traceback


def run_rank(request):
    log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.argv = request["argv"]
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
        rank = os.fork()
        if rank == 0:
            os._exit(run_rank(request))
        print(rank, flush=True)
        code = os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])
        with open(request["exit"], "w") as file:
            print(code, file=file)
        os._exit(0)
