"""Runs a fine-tuning tool as its users do, on one node: by its own command, or under the agent."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from dataclasses import dataclass, field

from hyperpod_graceful.rehearsal.agent_api import free_port
from tests.support.agent import CLI, Agent, training_environ
from tests.support.closing import assert_clean_end
from tests.support.fine_tuning.texts import questions
from tests.support.gang import SAVING
from tests.support.ranks import OFFLINE
from tools import toolchain
from tools.waiting import until

PATIENCE = 900  # seconds for one start
_QUIET = {**OFFLINE, "USE_HF": "1", "WANDB_MODE": "disabled", "GRADIO_ANALYTICS_ENABLED": "False"}


@dataclass(frozen=True)
class Job:
    environment: str
    command: tuple  # the tool's own; {NAME} stands for a variable's value
    module: str  # the file that this command hands to torchrun, and that users hand to `hyperpodrun`
    words: tuple
    files: dict  # its settings and data by file name; they are written as JSON, which is YAML too
    env: dict = field(default_factory=dict)


def losses(log):
    """What the tool printed for each step."""
    return re.findall(r"(?:\{'loss'|'loss/policy_avg'): '?([\d.e-]+)", log)


class Node:
    """A folder in which a job is started, again and again."""

    def __init__(self, folder, job, launcher, ranks):
        self.folder, self._job, self._launcher, self._ranks = folder, job, launcher, ranks
        self._env = {**_QUIET, "PYTHONUNBUFFERED": "1", **job.env}
        for name, content in job.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content))

    def run(self, stock=False, terminate_after=None):
        """Returns the log of one start, which completes unless it is terminated after that many steps."""
        start = self._under_the_agent if self._launcher == "agent" else self._by_its_own_command
        return start(stock, terminate_after)

    def forget(self):
        shutil.rmtree(self.folder / "out")

    def _under_the_agent(self, stock, steps):
        job = self._job
        (file,) = toolchain.prefix(job.environment).glob(f"lib/python3.??/site-packages/{job.module}")
        options = {"ranks": self._ranks, "run": SAVING, "stock": stock, "env": self._env}
        with contextlib.closing(
            Agent(
                self.folder,
                "--server-log-level=warning",
                file,
                *job.words,
                environment=job.environment,
                **options,
            )
        ) as agent:
            agent.start()
            if steps:
                agent.wait(lambda: len(losses(agent.log)) >= steps, f"{steps} steps", PATIENCE)
                assert agent.terminate().exit_code(PATIENCE) == 143, agent.tail
                if "on the way out" not in agent.log:  # The traceback is then the script's own.
                    agent.ends("interrupted", 143)
            else:
                agent.wait(lambda: agent.api.state() in ("completed", "faulted"), "the end", PATIENCE)
                assert agent.api.state() == "completed", agent.log[-8000:]
            return agent.log

    def _by_its_own_command(self, stock, steps):
        job, path = self._job, self.folder / "log"
        environ = {**training_environ(self.folder, job.environment), **self._env}
        environ |= {"NPROC_PER_NODE": str(self._ranks), "MASTER_PORT": str(free_port())}
        own = [word.format(**environ) for word in job.command]
        command = [*(() if stock else (CLI, "run", *SAVING, "--")), *own, *job.words]
        with path.open("w") as log:
            process = subprocess.Popen(
                command, env=environ, cwd=self.folder, stdout=log, stderr=log, start_new_session=True
            )
        try:
            if steps:
                until(
                    lambda: len(losses(path.read_text())) >= steps or process.poll() is not None,
                    path.read_text,
                    PATIENCE,
                )
                process.terminate()
            code = process.wait(PATIENCE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if steps:
            assert_clean_end(path.read_text(), code, "interrupted", 143)
        else:
            assert code == 0, path.read_text()[-6000:]
        return path.read_text()


# An epoch of 12 rows is three steps on two ranks, and six on one.
_TRAINING = {
    "output_dir": "out",
    "max_steps": 8,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-4,
    "lr_scheduler_type": "cosine",
    "logging_steps": 1,
    "use_cpu": True,
    "ddp_backend": "gloo",
    "bf16": False,
    "fp16": False,
    "report_to": "none",
}
_ROWS = list(questions(12))


def _words(settings):
    return tuple(word for name, value in settings.items() for word in (f"--{name}", str(value)))


def example(script, model, **more):
    """One of Transformers' own scripts for language models."""
    settings = {"model_name_or_path": model, "train_file": "texts.json", "validation_file": "texts.json"}
    command = ("torchrun", "--nproc_per_node={NPROC_PER_NODE}", "--master_port={MASTER_PORT}", str(script))
    words = _words({**settings, "do_train": True, "save_steps": 500, **_TRAINING, **more})
    files = {"texts.json": [{"text": " ".join(row)} for row in _ROWS]}
    return Job("frameworks-4", command, "", words, files)


def trl(kind, model, **more):
    names = ("prompt", "chosen", "rejected") if kind == "dpo" else ("prompt", "completion")
    rows = [
        dict(zip(names, (question, f" {right}", f" {wrong}"), strict=False))
        for question, right, wrong in _ROWS
    ]
    settings = {"model_name_or_path": model, "dataset_name": "data", "gradient_checkpointing": False}
    command = ("trl", kind, "--nproc_per_node={NPROC_PER_NODE}", "--master_port={MASTER_PORT}")
    settings |= {**_TRAINING, **more}
    del settings["ddp_backend"]  # The command itself would look for a process group.
    words = _words(settings)
    return Job("fine-tuning", command, f"trl/scripts/{kind}.py", words, {"data/train.json": rows})


def llamafactory(model, stage, **more):
    pairs = {"chosen": "chosen", "rejected": "rejected"}
    answers = {"pt": {}, "rm": pairs, "dpo": pairs, "kto": {"response": "chosen", "kto_tag": "label"}}
    columns = {"prompt": "prompt", **answers.get(stage, {"response": "chosen"})}
    dataset = {"file_name": "sums.json", "ranking": "chosen" in columns, "columns": columns}
    settings = {"model_name_or_path": str(model), "stage": stage, "do_train": True, "finetuning_type": "lora"}
    settings |= {"dataset": "sums", "template": "chatml", "overwrite_output_dir": True, "save_steps": 500}
    settings |= {"lora_dropout": 0.1, "disable_gradient_checkpointing": True, **_TRAINING, **more}
    files = {
        "train.yaml": settings,
        "data/dataset_info.json": {"sums": dataset},
        "data/sums.json": [
            {"prompt": question, "chosen": right, "rejected": wrong, "label": index % 3 > 0}
            for index, (question, right, wrong) in enumerate(_ROWS)
        ],
    }
    command = ("llamafactory-cli", "train")
    return Job(
        "llamafactory", command, "llamafactory/launcher.py", ("train.yaml",), files, {"FORCE_TORCHRUN": "1"}
    )


def swift(model, command="sft", **more):
    settings = {"model": model, "model_type": "llama", "template": "chatml", "dataset": "sums.json"}
    settings |= {"tuner_type": "lora", "torch_dtype": "float32", "gradient_checkpointing": False}
    settings |= {"dataloader_num_workers": 0, **_TRAINING, **more}
    rows = [_swift_row(more.get("rlhf_type", command), index, *row) for index, row in enumerate(_ROWS)]
    return Job(
        "ms-swift", ("swift", command), f"swift/cli/{command}.py", _words(settings), {"sums.json": rows}
    )


def _swift_row(stage, index, question, right, wrong):
    asked, answered = {"role": "user", "content": question}, {"role": "assistant", "content": right}
    if stage in ("pt", "grpo", "ppo"):
        return {"messages": [{**answered, "content": f"{question} {right}"} if stage == "pt" else asked]}
    more = {"sft": {}, "gkd": {}, "kto": {"label": index % 3 > 0}}.get(stage, {"rejected_response": wrong})
    return {"messages": [asked, answered], **more}
