"""Starts a tuning job's trial with the real toolkit, in a folder laid out like a container's /opt/ml."""

import json
from dataclasses import dataclass

GPUS = 4
LEARNING_RATE = "0.05"  # SageMaker adds the tuned values to the static ones

# Stand-ins for two programs of the image. The toolkit counts the lines of the first.
PROGRAMS = {
    "nvidia-smi": "\n".join(f"echo 'GPU {index}: stand-in'" for index in range(GPUS)),
    "torchrun": 'echo "$@" > "$HOME/torchrun.arguments"',
}


@dataclass
class Trial:
    log: list[str]
    torchrun_arguments: str | None  # None if torchrun was never called


def write_configuration(base, definition):
    resources = definition["ResourceConfig"]
    hosts = [f"algo-{number + 1}" for number in range(resources["InstanceCount"])]
    group = "homogeneousCluster"
    files = {
        "hyperparameters": {**definition["StaticHyperParameters"], "learning_rate": LEARNING_RATE},
        "inputdataconfig": {channel["ChannelName"]: {} for channel in definition.get("InputDataConfig", [])},
        "resourceconfig": {
            "hosts": hosts,
            "current_host": hosts[-1],
            "current_group_name": group,
            "current_instance_type": resources["InstanceType"],
            "instance_groups": [{"instance_group_name": group, "hosts": hosts}],
        },
    }
    (base / "input/config").mkdir(parents=True)
    for name, content in files.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(content))


def write_programs(folder):
    folder.mkdir()
    for name, commands in PROGRAMS.items():
        (folder / name).write_text(f"#!/bin/sh\n{commands}\n")
        (folder / name).chmod(0o755)


def start_trial(account, toolkit, definition):
    """Runs the trial's last host. The toolkit fetches the code that the SDK uploaded to the account."""
    base, programs, entry = (account.folder / name for name in ("ml", "bin", "entry.py"))
    write_configuration(base, definition)
    write_programs(programs)
    entry.write_text("from sagemaker_pytorch_container.training import main\nmain()\n")

    result = account.run(
        toolkit,
        entry,
        PATH=f"{programs}:/usr/bin:/bin",
        SAGEMAKER_BASE_DIR=base,
        SM_STUDIO_LOCAL_MODE="true",  # otherwise it waits for algo-1 to appear in DNS
    )
    assert (result.returncode, account.refused()) == (0, []), result.stderr
    recorded = account.folder / "torchrun.arguments"
    return Trial(result.stdout.splitlines(), recorded.read_text().strip() if recorded.exists() else None)
