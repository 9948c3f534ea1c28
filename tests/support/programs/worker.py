#!/usr/bin/env python
"""A worker that does what its options say. It leaves torch out, so that many can run at once."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("--name", default="rank " + os.environ.get("RANK", "?"))
parser.add_argument("--finish", action="store_true", help="exit 0 at once")
parser.add_argument("--finish-on", help="exit 0 once this file exists")
parser.add_argument("--fail", type=int, help="the last local rank exits with this; -N dies of signal N")
parser.add_argument("--first-attempt-only", action="store_true", help="later attempts just finish")
parser.add_argument("--save", type=float, help="answer a signal by saving for this long")
parser.add_argument("--save-until", help="and until this file exists")
parser.add_argument("--failed-save", type=int, help="local rank 0 exits with this instead of saving")
parser.add_argument("--exit", type=int, default=0, help="the exit code after saving")
parser.add_argument("--ignore", action="store_true", help="go on after a signal")
parser.add_argument("--lines", type=int, default=0, help="print this many just before exiting")
parser.add_argument("--spawn", help="a shell command to leave running, in a session of its own")
parser.add_argument("--show", nargs=argparse.REMAINDER, help="print these arguments and the environment")
# The agent hands a pre-train or post-train script its arguments as one word.
args = parser.parse_args(shlex.split(sys.argv[1]) if len(sys.argv) == 2 else None)
local_rank = int(os.environ.get("LOCAL_RANK", "0"))
received = []


def say(text):
    os.write(1, f"{args.name}: {text}\n".encode())


def note(number, _frame):
    received.append(number)
    say(f"got {signal.Signals(number).name} at {time.time()}")


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


def leave(code):
    for number in range(args.lines):
        say(f"line {number}")
    sys.exit(code)


if args.save is not None or args.ignore:
    for handled in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(handled, note)
if args.spawn:
    say(f"spawned {subprocess.Popen(args.spawn, shell=True, start_new_session=True).pid}")
if args.show is not None:
    seen = {"arguments": args.show, "environ": dict(os.environ), "path": sys.path}
    say(f"sees {json.dumps(seen)}")
say(f"training as pid {os.getpid()}")

if args.finish or (args.first_attempt_only and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"):
    leave(0)
if args.fail is not None and local_rank == int(os.environ["LOCAL_WORLD_SIZE"]) - 1:
    if args.fail < 0:
        os.kill(os.getpid(), -args.fail)
    leave(args.fail)
wait_for(lambda: (received and not args.ignore) or (args.finish_on and os.path.exists(args.finish_on)))
if received and not args.ignore:
    if args.failed_save and local_rank == 0:
        leave(args.failed_save)
    time.sleep(args.save)
    wait_for(lambda: not args.save_until or os.path.exists(args.save_until))
    say(f"saved after {len(received)} signal(s)")
    leave(args.exit)
say("finished")
leave(0)
