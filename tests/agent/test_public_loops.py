"""Two public hand-written loops take `resumable()`, and preemptions then change nothing.

Each is compared with its own run without `resumable()`. Both name CUDA wherever they have several ranks, so
both runs have that changed too.
"""

import contextlib
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.ranks import SCRIPTS, ForkServer, attempts
from tools import toolchain

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

ENVIRONMENT = "vision"
IMPORT = "from hyperpod_graceful_rank import resumable"
NANOGPT_ON_CPUS = {
    "f'cuda:{ddp_local_rank}'": "'cpu'",
    "torch.cuda.set_device(device)": "",
    "[ddp_local_rank]": "None",
}
NANOGPT_RESUMABLE = {
    "while True:": f"""{IMPORT}
kept = dict(batch=(X, Y), best=best_val_loss)
run = resumable(out_dir, model=model, optimizer=optimizer, scaler=scaler, kept=kept)
(X, Y), best_val_loss = kept['batch'], kept['best']
for iter_num in run.steps(iter_num, max_iters + 1):""",
    "    local_iter_num += 1": "    local_iter_num += 1\n    kept.update(batch=(X, Y), best=best_val_loss)",
}
NANOGPT_OPTIONS = """--backend=gloo --dtype=float32 --compile=False --dataset=random --n_layer=2 --n_head=2
--n_embd=32 --block_size=16 --batch_size=4 --gradient_accumulation_steps=4 --dropout=0.1 --max_iters=12
--warmup_iters=3 --lr_decay_iters=12 --eval_interval=4 --eval_iters=2"""
VISION_ON_CPUS = {
    "torch.cuda.set_device(args.gpu)": "torch.manual_seed(args.rank)",  # The script sets no seed.
    '"nccl"': '"gloo"',
    'device="cuda"': 'device="cpu"',
    "[args.gpu]": "None",
}
VISION_RESUMABLE = {
    "import presets": f"{IMPORT}\nimport presets",
    "for epoch in range(": "run = resumable(args.output_dir, model=model, optimizer=optimizer, "
    "scheduler=lr_scheduler, ema=model_ema, scaler=scaler)\n    for epoch in run.epochs(",
    "\n        train_one_epoch(model, criterion, optimizer, data_loader": "\n        train_one_epoch(model, "
    "criterion, optimizer, run.batches(data_loader)",
    "enumerate(metric_logger.log_every(": "(metric_logger.log_every(",
}
VISION_OPTIONS = """--data-path=images --output-dir=out --device=cpu --model=resnet18 --batch-size=4
--workers=2 --epochs=3 --lr=0.01 --lr-scheduler=cosineannealinglr --lr-warmup-epochs=1
--lr-warmup-method=linear --auto-augment=ta_wide --random-erase=0.3 --mixup-alpha=0.2 --cutmix-alpha=1.0
--model-ema --model-ema-steps=2 --train-crop-size=32 --val-crop-size=32 --val-resize-size=36"""
DIGEST = """
import hashlib, sys, torch
def walk(value):
    if isinstance(value, dict):
        return [(key, walk(each)) for key, each in sorted(value.items(), key=lambda item: str(item[0]))]
    return hashlib.sha256(value.numpy().tobytes()).hexdigest() if torch.is_tensor(value) else value
print(walk(torch.load(sys.argv[1], weights_only=False)))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    modules = ("torch._dynamo", "torchvision")
    with contextlib.closing(
        ForkServer(tmp_path_factory.mktemp("server"), *modules, environment=ENVIRONMENT)
    ) as it:
        yield it


def copy_scripts(variable, what, folder):
    if variable not in os.environ:
        pytest.skip(f"{variable} must name {what}")
    for path in Path(os.environ[variable]).glob("*.py"):
        shutil.copy(path, folder)


def change(paths, changes):
    for old, new in changes.items():
        (path,) = (each for each in paths if old in each.read_text())
        path.write_text(path.read_text().replace(old, new))


def assert_preemptions_change_nothing(server, folder, options, changes, updates, result):
    """Each start is drained after so many `updates`. `result` is the script's own checkpoint."""

    def digest():
        python = toolchain.prefix(ENVIRONMENT) / "bin/python"
        return subprocess.run([python, "-c", DIGEST, folder / result], check=True, capture_output=True).stdout

    with attempts(server, folder, SCRIPTS / "watched.py") as start:
        words = (folder / "train.py", *options.split())
        expected = start(*words, agent=False).ends(0).lines("weights"), digest()
        shutil.rmtree(folder / "out")
        change([folder / "train.py"], changes)
        runs = [start(*words, events={f"update {n}": "pause"}).drain_at(f"update {n}") for n in updates]
        runs.append(start(*words).ends(0))
    assert len(set(expected[0])) > sum(updates)
    assert ([line for run in runs for line in run.lines("weights")], digest()) == expected
    assert [(run.verdicts, run.restarts) for run in runs[1:]] == [({"checked"}, 0)] * len(updates)


def test_nanogpt(request, folder):
    copy_scripts("NANOGPT", "a checkout of nanoGPT", folder)
    change([folder / "train.py"], NANOGPT_ON_CPUS)
    (data := folder / "data/random").mkdir(parents=True)
    for name in ("train", "val"):
        tokens = random.Random(name).choices(range(200), k=5000)
        (data / f"{name}.bin").write_bytes(b"".join(each.to_bytes(2, "little") for each in tokens))
    # The second drain comes just before an evaluation, which only rank 0 makes.
    server = request.getfixturevalue("server")
    assert_preemptions_change_nothing(
        server, folder, NANOGPT_OPTIONS, NANOGPT_RESUMABLE, (3, 5), "out/ckpt.pt"
    )


def test_torchvisions_classification_reference(request, folder):
    copy_scripts("TORCHVISION_CLASSIFICATION", "references/classification of torchvision 0.14", folder)
    change([folder / "train.py", folder / "utils.py"], VISION_ON_CPUS)
    for part, count in (("train", 40), ("val", 8)):
        for number in range(count):
            path = folder / f"images/{part}/{number % 8}/{number}.ppm"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"P6 48 48 255\n" + random.Random(str(path.name)).randbytes(48 * 48 * 3))
    # An epoch has five steps, so the drains come within the first, at its end, and within the second.
    server = request.getfixturevalue("server")
    assert_preemptions_change_nothing(
        server, folder, VISION_OPTIONS, VISION_RESUMABLE, (3, 2, 2), "out/checkpoint.pth"
    )
