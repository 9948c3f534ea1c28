"""Preempts a job on this machine, with no cluster, and finds out what that cost."""
