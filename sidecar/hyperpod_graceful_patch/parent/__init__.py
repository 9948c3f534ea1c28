"""The one process that supervises a command: its start, its signals, its launcher and its end."""
