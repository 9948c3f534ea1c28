"""Each real launcher on one node, in each shape of command: a preempted job ends as a stock one does."""

import hashlib
import json
import re
import shlex
import shutil
import subprocess
import zipfile

import pytest

from tests.support.closing import closing
from tests.support.fine_tuning import jobs
from tests.support.gang import SAVING
from tests.support.ranks import FRAMEWORKS, OFFLINE, SCRIPTS, lines, steps
from tools import models, toolchain

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

PATIENCE = 900  # seconds for one start

# TRAIN is the command that is preempted, and OTHER is the same with another output folder.
SHAPES = {
    "direct": None,
    "shell": "TRAIN && echo published",
    "tee": "TRAIN 2>&1 | tee tee.log; echo published",
    "pip": "pip install --no-index --target deps tiny-1-py3-none-any.whl && TRAIN && echo published",
    "first-of-two": "TRAIN && echo published && OTHER >other.log",
    "second-of-two": "EVENTS={} OTHER >other.log && TRAIN && echo published",
}


class Script:
    """A launcher of a script that prints its steps and its weights, and pauses where it is told to."""

    def __init__(self, front, environment=FRAMEWORKS, **options):
        self.environment, self._front, self._options = environment, front, options
        self.env = {"EVENTS": json.dumps({"begin 3": "pause"})}

    def prepare(self, folder):
        pass

    def command(self, output):
        options = json.dumps({"output_dir": output, **self._options})
        return [*self._front.split(), str(SCRIPTS / "with_transformers.py"), options]

    def preempt(self, container, network):
        container.wait(lambda: "paused at begin 3" in container.log, "training", PATIENCE)
        container.terminate().prints("; waiting up to")
        network.touch("go begin 3")

    def progress(self, log):
        return steps(log)

    def weights(self, log, folder):
        (line,) = lines(log, "weights ")
        return line


class LightningScript(Script):
    def command(self, output):
        return ["python", str(SCRIPTS / "lightning_starts_ranks.py"), output]


class FineTuner:
    """Its model is tiny, and has steps enough that the job is still training when the signal comes."""

    _TINY = """
import sys, transformers
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
config.update(dict(hidden_size=8, intermediate_size=8, head_dim=8, num_hidden_layers=1))
config.update(dict(num_attention_heads=1, num_key_value_heads=1))
transformers.set_seed(7)
transformers.LlamaForCausalLM(config).save_pretrained("model")
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained("model")
"""

    def __init__(self, job, options, result):
        self._job, self._options, self._result = job, options, result
        self.environment = job.environment
        self.env = {**job.env, "NPROC_PER_NODE": "2", "USE_HF": "1", "PYTHONUNBUFFERED": "1"}

    def prepare(self, folder):
        python = toolchain.prefix(self.environment) / "bin/python"
        command = [python, "-c", self._TINY, models.folder(models.SMOLLM2)]
        subprocess.run(command, cwd=folder, env=OFFLINE, check=True)
        for name, content in self._job.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content))

    def command(self, output):
        return [*self._job.command, *self._job.words, *self._options.replace("OUTPUT", output).split()]

    def preempt(self, container, network):
        container.wait(lambda: jobs.losses(container.log), "a step", PATIENCE).terminate()

    def progress(self, log):
        return jobs.losses(log)

    def weights(self, log, folder):
        return hashlib.sha256(max(folder.glob(self._result)).read_bytes()).hexdigest()


ZERO = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 1},
}
LAUNCHERS = {
    "torch-module": Script("python -m torch.distributed.run --nproc-per-node=2"),
    "accelerate": Script("accelerate launch --multi_gpu --num_processes=2"),
    "accelerate-alone": Script("accelerate launch --num_processes=1"),
    "deepspeed": Script("deepspeed --num_gpus=2 --no_local_rank", "deepspeed", use_cpu=False, deepspeed=ZERO),
    "lightning": LightningScript("python"),
    "python": Script("python"),
    "llamafactory": FineTuner(
        jobs.llamafactory("model", "sft"), "max_steps=40 output_dir=OUTPUT", "out/*.safetensors"
    ),
    "swift": FineTuner(
        jobs.swift("model", max_steps=40), "--output_dir OUTPUT", "out/v*/checkpoint-40/*.safetensors"
    ),
}
_STOCK_RESULTS = {}


def write_wheel(folder):
    with zipfile.ZipFile(folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")


def in_shape(shape, launcher):
    if shape is None:
        return launcher.command("out")
    commands = {"TRAIN": launcher.command("out"), "OTHER": launcher.command("other")}
    return ["bash", "-c", re.sub("TRAIN|OTHER", lambda word: shlex.join(commands[word[0]]), shape)]


def stock_result(network, launcher):
    if launcher not in _STOCK_RESULTS:
        options = {"env": {**launcher.env, "EVENTS": "{}"}, "environment": launcher.environment}
        stock = network.start("node", *launcher.command("out"), stock=True, **options)
        assert finish(stock) == 0, stock.log[-6000:]
        _STOCK_RESULTS[launcher] = launcher.progress(stock.log), launcher.weights(stock.log, network.folder)
        shutil.rmtree(network.folder / "out", ignore_errors=True)
    return _STOCK_RESULTS[launcher]


def finish(container):
    return container.wait(lambda: not container.running, "its end", PATIENCE).exit_code()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_preempted_job_ends_as_a_stock_one_that_was_left_alone(network, folder, name, shape):
    launcher, command = LAUNCHERS[name], in_shape(SHAPES[shape], LAUNCHERS[name])
    launcher.prepare(folder)
    write_wheel(folder)
    progress, weights = stock_result(network, launcher)
    options = {"run": SAVING, "env": launcher.env, "environment": launcher.environment}

    first = network.start("node", *command, **options)
    launcher.preempt(first, network)
    assert first.ends("interrupted", 143).startswith(f"saved step {len(launcher.progress(first.log))} to ")
    assert not lines(first.log, "published")
    assert (folder / "other.log").exists() == (shape == "second-of-two")

    second = network.start("node", *command, **options)
    assert (finish(second), closing(second.log)[0]) == (0, "completed"), second.log[-6000:]
    assert launcher.progress(first.log) + launcher.progress(second.log) == progress
    assert launcher.weights(second.log, folder) == weights
    assert len(lines(second.log, "published")) == (shape != "direct")
