"""Errors of our own inside a rank, and how any error is put on one line."""

import errno
import re

# torch raises most of these as a plain RuntimeError.
_ELSEWHERE = re.compile(
    r"^(Dist\w*|OutOfMemory|Accelerator)Error|out of memory|allocate memory"
    r"|\b(cuda|hip|xpu) error|cublas|cudnn"
    r"|\b(gloo|nccl)\b|connection (closed|reset|refused)|timed out|broken pipe|killed by signal"
    r"|input/output error|stale file handle|transport endpoint",
    re.IGNORECASE,
)


class Unsupported(Exception):
    """The framework, or the script's use of it, is not as its adapter knows it."""


class BadCheckpoint(RuntimeError):
    """Ends a rank that must not train on from what it has loaded."""


def is_of_distributed_checkpoint(error: BaseException) -> bool:
    """torch.distributed.checkpoint raises it on every rank, and it is no Exception."""
    return type(error).__name__ == "CheckpointException"


def describe(error: BaseException) -> str:
    for cause, _ in getattr(error, "failures", {}).values() if is_of_distributed_checkpoint(error) else ():
        return describe(cause)
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, Unsupported) else f"{type(error).__name__}: {text}"


def is_checkpoints_fault(error: BaseException) -> bool:
    """An I/O error, a lost peer or a device's trouble says nothing of a checkpoint. A damaged file does."""
    if isinstance(error, ConnectionError | TimeoutError | MemoryError) or _ELSEWHERE.search(describe(error)):
        return False
    return not isinstance(error, OSError) or error.errno in (None, errno.ENOENT, errno.EINVAL)
