"""Has a resumed run write to its TensorBoard folder, where Transformers would name a new one by the time."""

import os
from typing import Any


def folder(trainer: Any) -> str | None:
    writers = (getattr(each, "tb_writer", None) for each in trainer.callback_handler.callbacks)
    return next((os.path.abspath(each.get_logdir()) for each in writers if hasattr(each, "get_logdir")), None)  # type: ignore[union-attr]


def keep_folder(trainer: Any, saved: str | None) -> None:
    args = trainer.args
    for callback in trainer.callback_handler.callbacks if saved else ():
        if getattr(callback, "tb_writer", False) is not None:
            continue
        if hasattr(callback, "logging_dir"):  # since version 5
            callback.logging_dir = callback.logging_dir or saved
        elif os.path.dirname(args.logging_dir) == os.path.join(args.output_dir, "runs"):
            args.logging_dir = saved
