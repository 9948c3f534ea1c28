"""A script written for AWS's elastic training, with nothing of ours in it."""

import os
import time

from hyperpod_elastic_agent.elastic_event_handler import elastic_event_detected

os.write(1, b"rank 0: training\n")
while not elastic_event_detected():
    time.sleep(0.01)
os.write(1, b"rank 0: saved\n")
