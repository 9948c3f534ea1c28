"""Lets a test stop a script, or break it, at a chosen moment.

EVENTS maps an event to an action. "1:saving 4" is that event on rank 1 alone.
"""

import ctypes
import errno
import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
import time


def is_witness():
    """Whether a drain has saved and only begins the next step. The resumed run takes that step in full."""
    frame = sys._getframe()
    while frame and not getattr(
        frame.f_locals.get("loop") if "hyperpod_graceful" in frame.f_code.co_filename else None,
        "is_leaving",
        False,
    ):
        frame = frame.f_back
    return frame is not None


def own_rank():
    return next(
        (os.environ[name] for name in ("RANK", "SLURM_PROCID", "LOCAL_RANK") if name in os.environ), "0"
    )


def event(name, show=False):
    rank = own_rank()
    if is_witness():
        name, show = f"witness {name}", False
    if show and rank == "0":
        os.write(1, f"{name}\n".encode())
    actions = json.loads(os.environ.get("EVENTS", "{}"))
    action = actions.get(f"{rank}:{name}") or actions.get(name)
    if action and name.startswith("witness"):
        os.write(1, f"{name}\n".encode())
    if action == "hang":
        time.sleep(3600)
    elif action == "out of memory":
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    elif action == "pause":
        os.write(1, f"paused at {name}\n".encode())
        while not os.path.exists(os.path.join(os.environ["GO"], f"go {name}")):
            time.sleep(0.01)
        if room := os.environ.get(f"LARGEST_FILE_{rank}"):  # From here this rank's disk is as good as full.
            fill_disk(int(room))
    elif action == "late":
        time.sleep(22)  # longer than the ranks' clients wait for each other
    elif action == "slow":
        time.sleep(35)  # longer than torch's launchers wait before SIGKILL
    elif action == "holds the GIL":  # as a compiler or a tokenizer may, so that no thread of the rank answers
        ctypes.PyDLL(None).sleep(9)
    elif action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fill_disk(room):
    """The log is a file too, so another process writes it."""
    log = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    for descriptor in (1, 2):
        os.dup2(log.stdin.fileno(), descriptor)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


def show_weights(model):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    values = b"".join(each.detach().numpy().tobytes() for each in whole)
    event(f"weights {hashlib.sha256(values).hexdigest()}", show=True)
