"""An entry script that runs the rest of its arguments as its child, in the way that the first one names."""

import multiprocessing
import os
import runpy
import shlex
import signal
import subprocess
import sys
import time

how, *trainer = sys.argv[1:]
command = [sys.executable, *trainer]


def train(rank, words):
    sys.argv = [*words, f"--name=child-{rank}"]
    runpy.run_path(words[0], run_name="__main__")


if __name__ == "__main__":
    if how == "call":
        subprocess.run(command, env=os.environ.copy())
    elif how == "system":
        os.system(shlex.join(command) + "; true")
    elif how == "poll":
        child = subprocess.Popen(command)
        while child.poll() is None:
            time.sleep(0.05)
    elif how in ("pipe", "slow-pipe", "endless-pipe"):
        child = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        for line in child.stdout:
            time.sleep(0.3 if how == "slow-pipe" else 0)  # as if it also sent the line to a service
            print(line, end="", flush=True)
        if how == "endless-pipe":
            time.sleep(3600)
        child.wait()
    elif how == "forward":
        child = subprocess.Popen(command)
        signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
        child.wait()
    elif how == "mp.spawn":
        import torch.multiprocessing

        torch.multiprocessing.spawn(train, (trainer,), nprocs=2)
    else:
        context = multiprocessing.get_context(how)
        children = [context.Process(target=train, args=(rank, trainer)) for rank in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
    print("went on", flush=True)
