"""Has a resumed run go on with its logs, where it would start a new `version_N` or an empty file."""

import csv
import io
import os
import sys
from pathlib import Path
from typing import Any

from .... import log
from ... import trackers
from ...checkpoints.state import plain
from ...checkpoints.state.training import Stored
from ...wrapping import Hooks, nothing


def capture(trainer: Any, cuts_tables: bool = True) -> list[Stored]:
    """Survivors cannot know how far rank 0 had written its tables, so after their save those stay whole."""
    return [
        {
            "root": _root(each),
            "version": _version(each),
            "table": _table(each, cuts_tables),
            "mlflow": _mlflow_run(each),
        }
        for each in trainer.loggers
    ]


def keep_folders(trainer: Any, stored: list[Stored], hooks: Hooks) -> None:
    """Comes before Lightning sets its loggers up."""
    for logger, saved in zip(trainer.loggers, stored, strict=False):
        if saved.get("mlflow") and trainer.is_global_zero and getattr(logger, "_run_id", "") is None:
            _continue_mlflow_run(logger, saved["mlflow"])
        if saved["root"] is None or saved["root"] != _root(logger) or logger._experiment is not None:
            continue
        if logger._version is None and saved["version"] is not None:
            logger._version = saved["version"]
        if saved["table"]:
            writer = sys.modules[_csv_class(logger).__module__].ExperimentWriter
            hooks.replace(writer, "_check_log_dir_exists", nothing)  # That check would delete the file.
        for callback in trainer.callbacks:
            if hasattr(callback, "config_filename"):  # LightningCLI's callback raises if its file exists.
                hooks.replace(callback, "overwrite", True)


def restore(trainer: Any, stored: list[Stored]) -> None:
    """Cuts each CSV file back to the rows that it had at the save."""
    for logger, saved in zip(trainer.loggers, stored, strict=False):
        table = saved["table"]
        writer: Any = getattr(logger, "_experiment", None)
        is_same_file = table and getattr(writer, "metrics_file_path", None) == table["path"]
        if not (is_same_file and trainer.is_global_zero):
            continue
        path = Path(table["path"])
        if table["size"] is None:
            writer.metrics_keys = (
                next(csv.reader(path.read_text().splitlines()[:1]), []) if path.exists() else []
            )
            continue
        writer.metrics = plain.decode(table["unwritten"])
        writer.metrics_keys = list(table["columns"]) if path.exists() else []
        if not table["size"]:
            path.unlink(missing_ok=True)
        elif path.exists() and path.stat().st_size != table["size"]:
            path.write_bytes(_with_columns(path.read_bytes(), table["columns"])[: table["size"]])


def _mlflow_run(logger: Any) -> str | None:
    return getattr(logger, "_run_id", None) if hasattr(logger, "_mlflow_client") else None


def _continue_mlflow_run(logger: Any, run_id: str) -> None:
    with log.suppress(Exception):  # The run may have been deleted.
        run = logger._mlflow_client.get_run(run_id)
        if run.info.lifecycle_stage == "active":
            trackers.keep_mlflow_parameters(sys.modules["mlflow"], run)
            logger._run_id = run_id


def _with_columns(content: bytes, columns: list[str]) -> bytes:
    """Later rows may have added columns."""
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(csv.DictReader(io.StringIO(os.fsdecode(content), newline="")))
    return os.fsencode(text.getvalue())


def _root(logger: Any) -> str | None:
    names = {each.__name__ for each in type(logger).__mro__}
    is_local = names & {"CSVLogger", "TensorBoardLogger"} and "://" not in str(logger.save_dir)
    return os.path.join(logger.save_dir, str(logger.name or "")) if is_local else None


def _version(logger: Any) -> int | None:
    version = getattr(logger, "_version", None)
    return version if isinstance(version, int) else None


def _csv_class(logger: Any) -> Any:
    return next(each for each in type(logger).__mro__ if each.__name__ == "CSVLogger")


def _table(logger: Any, is_cut: bool) -> Stored | None:
    writer: Any = getattr(logger, "_experiment", None)
    if not (_root(logger) and hasattr(writer, "metrics_keys")):
        return None
    path = writer.metrics_file_path
    if not is_cut:
        return {"path": path, "size": None}
    size = os.path.getsize(path) if os.path.exists(path) else 0
    return {
        "path": path,
        "size": size,
        "columns": list(writer.metrics_keys),
        "unwritten": plain.encode(writer.metrics),
    }
