"""A pod in, a pod out. Does no I/O."""
