"""The errors that a command shows as one line."""


class CommandError(Exception):
    """The command could not do its work. The message names the cause, and says what to do."""

    exit_code = 1


class InputError(CommandError):
    """Bad usage or input."""

    exit_code = 2


class TimedOut(CommandError):
    exit_code = 124  # as from timeout(1)
