"""Pretrained models for the tests. Each is downloaded once into .tools/, and used offline from there."""

import subprocess
from pathlib import Path

from tools import toolchain

DISTILGPT2 = "distilbert/distilgpt2"
DISTILBERT = "distilbert/distilbert-base-uncased"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILES = ["config.json", "generation_config.json", "model.safetensors", "*token*.json", "vocab.json", "*.txt"]
_DOWNLOAD = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=sys.argv[3:])
"""


def folder(name: str) -> Path:
    def download(target: Path) -> None:
        python = toolchain.prefix("frameworks") / "bin/python"
        subprocess.run([python, "-c", _DOWNLOAD, name, target, *_FILES], check=True)

    return toolchain.cached(f"model-{name.partition('/')[2].lower()}", (name, _FILES), download)
