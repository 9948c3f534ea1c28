"""Has a resumed run go on with its curve in Weights & Biases or MLflow, unless the script chose an id.

A run that the framework opens gets the id that the checkpoint holds. One that the script opens before it
trains cannot know the checkpoint yet, so it goes by the run id and the command line.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

from .. import log, variables

_TAG = "hyperpod-graceful.unfinished"
_opened = itertools.count()
_of_loop: list[dict[str, str]] = []  # the ids for the loop that is running, if one is


@contextlib.contextmanager
def continuing(ids: dict[str, str]) -> Iterator[None]:
    _of_loop.append(dict(ids))
    try:
        yield
    finally:
        _of_loop.pop()


def current() -> dict[str, str]:
    wandb = getattr(sys.modules.get("wandb"), "run", None)
    found = {"wandb": wandb and wandb.id, "mlflow": (run := _mlflow_run()) and run.info.run_id}
    return {name: each for name, each in found.items() if isinstance(each, str)}


def finished() -> None:
    """Untags the MLflow run, since a later start of the same command is other training."""
    with log.suppress(Exception):
        if (run := _mlflow_run()) and _TAG in run.data.tags:
            sys.modules["mlflow"].delete_tag(_TAG)


def adapt_wandb(wandb: Any) -> None:
    original = wandb.init

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        settings = kwargs.get("settings")
        chosen = [kwargs.get(name) for name in ("id", "fork_from", "resume_from")]
        chosen += [os.environ.get(f"WANDB_{name}") for name in ("RUN_ID", "SWEEP_ID", "RESUME")]
        chosen += [
            settings.get("run_id") if isinstance(settings, dict) else getattr(settings, "run_id", None)
        ]
        if not (any(chosen) or kwargs.get("resume") not in (None, "allow")):
            run_id = _of_loop[-1].pop("wandb", None) if _of_loop else _key()
            with log.suppress(wandb.Error):  # The run may have been deleted.
                if run_id:
                    return original(*args, **{**kwargs, "id": run_id, "resume": "allow"})
        return original(*args, **kwargs)

    wandb.init = init


def adapt_mlflow(mlflow: Any) -> None:
    original = mlflow.start_run

    @functools.wraps(original)
    def start_run(run_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if run_id or args or "MLFLOW_RUN_ID" in os.environ or (kwargs.get("nested") and not _of_loop):
            return original(run_id, *args, **kwargs)
        with log.suppress(Exception):  # The run may have been deleted.
            if _of_loop:
                run_id = _of_loop[-1].pop("mlflow", None)
            else:
                kwargs["tags"] = {**(kwargs.get("tags") or {}), _TAG: (key := _key())}
                experiments = [kwargs["experiment_id"]] if kwargs.get("experiment_id") else None
                found = mlflow.search_runs(experiments, f"tags.`{_TAG}` = '{key}'", output_format="list")
                run_id = found[0].info.run_id if found else None
            if run_id:
                keep_mlflow_parameters(mlflow, mlflow.get_run(run_id))
                return original(run_id, **kwargs)
        return original(**kwargs)

    mlflow.start_run = start_run


def keep_mlflow_parameters(mlflow: Any, run: Any) -> None:
    """MLflow raises if a parameter is logged again with another value, as a folder of logs may have."""
    client, known = mlflow.MlflowClient, run.data.params
    log_batch, log_param = client.log_batch, client.log_param

    def log_new(
        self: Any, run_id: str, metrics: Any = (), params: Any = (), *args: Any, **kwargs: Any
    ) -> Any:
        params = [each for each in params or () if run_id != run.info.run_id or each.key not in known]
        return log_batch(self, run_id, metrics, params, *args, **kwargs)

    def log_if_new(self: Any, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        is_known = run_id == run.info.run_id and key in known
        return log_param(self, run_id, key, known[key] if is_known else value, *args, **kwargs)

    client.log_batch, client.log_param = log_new, log_if_new


def _mlflow_run() -> Any:
    return getattr(sys.modules.get("mlflow"), "active_run", lambda: None)()


def _key() -> str:
    place = [os.environ.get(name) for name in (variables.RUN_ID, "RANK", "JOB_COMPLETION_INDEX")]
    place[-1] = place[-1] or os.environ.get(variables.TASK)
    return hashlib.sha256(repr((place, sys.argv, next(_opened))).encode()).hexdigest()[:16]
