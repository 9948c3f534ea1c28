"""Errors of our own inside a rank, and how any error is put on one line."""


class Unsupported(Exception):
    """The framework, or the script's use of it, is not as its adapter knows it."""


class BadCheckpoint(RuntimeError):
    """Ends a rank that must not train on from what it has loaded."""


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, Unsupported) else f"{type(error).__name__}: {text}"
