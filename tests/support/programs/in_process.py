"""A worker for --inprocess-restart. Files in the working directory tell it what to do next."""

import os
import queue
import signal
import sys
import time

from hyperpod_elastic_agent import InProcessRestartSocketClient


def say(text):
    os.write(1, f"worker: {text}\n".encode())


def told(name):
    return os.path.exists(name)


def stopped():
    try:
        return client._hyperpod_wait_fault_queue.get(timeout=0.02)
    except queue.Empty:
        return None


def save(*_):
    if not told("ignore"):
        say("saved")
        os._exit(0)


signal.signal(signal.SIGTERM, save)
say("loading")
while told("stay-loading"):
    time.sleep(0.02)
if told("crash"):
    sys.exit(3)
client = InProcessRestartSocketClient()
while True:
    client.hyperpod_barrier()
    client.hyperpod_past_rcb_barrier()
    say("training")
    while not stopped():
        if told("finish"):
            sys.exit(0)
        if told("crash"):
            sys.exit(3)
        if told("fault"):
            os.unlink("fault")
            client.hyperpod_send_fault(rank=0)
