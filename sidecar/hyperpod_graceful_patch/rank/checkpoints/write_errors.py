"""Keeps a write that fails on one rank from costing the job."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ... import log
from ..errors import describe, is_of_distributed_checkpoint
from ..wrapping import Hooks
from .saving import NotSaved
from .state.tensors import torch

# torch reports a full disk in words of its own.
_FULL = re.compile(r"no space left|quota exceeded|file write failed|unexpected pos", re.IGNORECASE)

WriteFunction = tuple[Any, str]  # an object, and the name of its function that writes on this rank alone


@contextlib.contextmanager
def failing_at_the_end(writers: list[WriteFunction], engine: Any) -> Iterator[None]:
    """A sharded save has collectives between its writes, which a rank that had raised would never join."""
    failures: list[BaseException] = []

    def deferred(write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return write(*args, **kwargs)
        except Exception as error:
            log.ignored()
            failures.append(error)

    def make_folders(make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        deferred(make, *args, **kwargs) if kwargs.get("exist_ok") else make(*args, **kwargs)

    def save_with_deepspeed(save: Callable[..., Any], folder: str, tag: Any = None, **kwargs: Any) -> None:
        save(folder, tag, **{**kwargs, "save_latest": False})  # DeepSpeed writes it between two barriers.
        if engine.global_rank == 0:
            deferred(Path(folder, "latest").write_text, tag or f"global_step{engine.global_steps}")

    with Hooks() as hooks:
        for owner, name in [(torch(), "save"), *writers]:
            hooks.wrap(owner, name, deferred)
        hooks.wrap(os, "makedirs", make_folders)
        if engine:
            hooks.wrap(engine, "_copy_recovery_script", deferred)
            hooks.wrap(engine, "save_checkpoint", save_with_deepspeed)
        try:
            yield
        except BaseException as error:
            if not is_of_distributed_checkpoint(error):
                raise
            failures.append(error)
    if failures:
        raise NotSaved(describe(failures[0]))


@contextlib.contextmanager
def making_room(writers: list[WriteFunction], free: Callable[[], bool]) -> Iterator[None]:
    """Around a save of the script's. A quota fills up unseen, so a failed write is repeated after `free`."""

    def retried(write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return write(*args, **kwargs)
        except Exception as error:
            is_open_file = any(isinstance(each, io.IOBase) for each in (*args, *kwargs.values()))
            if is_open_file or not (_FULL.search(f"{error} {error.__context__}") and free()):
                raise
            log.ignored()
        return write(*args, **kwargs)

    with Hooks() as hooks:
        for owner, name in [(torch(), "save"), *writers]:
            hooks.wrap(owner, name, retried)
        yield
