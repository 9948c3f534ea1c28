"""Finds, signals, waits for and reaps the processes around the agent."""
