"""The error that a command shows as one line."""


class InputError(Exception):
    """Bad usage or input. The message names the cause, and the command exits 2."""
