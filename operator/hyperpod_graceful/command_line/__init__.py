"""Reads how a container starts the agent, as far as its manifest tells. Does no I/O."""
