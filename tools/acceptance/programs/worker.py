"""Trains until a signal comes, and then saves. Usage: worker.py SAVE_SECONDS [TRAIN_SECONDS]"""

import signal
import sys
import time

save_seconds = float(sys.argv[1])
finish_at = time.monotonic() + float(sys.argv[2] if len(sys.argv) > 2 else "inf")
received: list[int] = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _frame: received.append(number))

print("worker: training", flush=True)
while not received and time.monotonic() < finish_at:
    time.sleep(0.005)
if received:
    print(f"worker: got {signal.Signals(received[0]).name}", flush=True)
    time.sleep(save_seconds)
    print("worker: saved", flush=True)
