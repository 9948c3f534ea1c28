"""`hyp list` fails for a whole namespace if one job has a key that the SDK's model does not know."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from hyperpod_graceful.cli.main import main
from hyperpod_graceful.injection import pod as injection
from hyperpod_graceful.model.settings import Settings
from hyperpod_graceful.model.sidecar import SidecarSpec
from tools.toolchain import Environment, prefix

FIXTURES = Path(__file__).parents[1] / "unit/fixtures/manifests"

# Only what the job model imports: the SDK's own requirements include the AWS CLI, Jupyter widgets and tox.
PACKAGES = """
sagemaker-hyperpod==3.12.0 annotated-types==0.8.0 boto3==1.45.8 botocore==1.45.8
certifi==2026.10.19.post1 charset-normalizer==3.5.3 click==8.1.7 durationpy==0.12 idna==3.22
jmespath==1.1.0 kubernetes==37.0.3 oauthlib==4.0.1 pydantic==2.14.4 pydantic-core==2.50.5
python-dateutil==4.0.0 pyyaml==6.0.5 requests==2.32.4 requests-oauthlib==2.0.0 s3transfer==0.19.5
typing-extensions==4.16.0 typing-inspection==0.4.5 urllib3==2.8.1 websocket-client==1.9.2
"""
HYP = Environment(("python=3.11",), ("--no-deps", *PACKAGES.split()))

# What `hyp list` does with the API server's answer. It prints each job's complaint, or null.
LOAD = """
import json, sys

def no_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise RuntimeError(f"{event} is not allowed here")

sys.addaudithook(no_network)
from pydantic import ValidationError
from sagemaker.hyperpod.training import _load_hp_job_list

def complaint(job):
    try:
        _load_hp_job_list({"items": [job]})
    except ValidationError as error:
        return str(error)

print(json.dumps([complaint(job) for job in json.load(sys.stdin)]))
"""


@pytest.fixture
def complaints(tmp_path):
    python = prefix("hyp", HYP) / "bin/python"
    env = {
        "HOME": str(tmp_path),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-west-2",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

    def load(jobs):
        done = subprocess.run(
            [python, "-c", LOAD], input=json.dumps(jobs), env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return load


def jobs_in(text):
    objects = [item for document in yaml.safe_load_all(text) for item in document.get("items", [document])]
    return [item for item in objects if item["kind"] == "HyperPodPyTorchJob"]


def test_the_sdk_loads_every_injected_fixture(complaints, capsys):
    jobs = []
    for file in sorted(FIXTURES.iterdir()):
        assert main(["inject", str(file)]) == 0
        jobs += jobs_in(capsys.readouterr().out)
    assert len(jobs) == len(list(FIXTURES.iterdir()))
    assert complaints(jobs) == [None] * len(jobs)


def test_the_sdk_loads_what_only_a_chart_adds_and_does_refuse_an_unknown_key(complaints):
    (job,), (spoilt,) = (jobs_in((FIXTURES / "hooks.yaml").read_text()) for _ in range(2))
    sidecar = SidecarSpec("example.com/hyperpod-graceful:1", "Always", pull_secrets=("ours",))
    for group in job["spec"]["replicaSpecs"]:
        settings = Settings(enabled=True, drain_timeout=300, gang=True)
        group["template"] = injection.inject(group["template"], settings, sidecar, token="secret").pod
    spoilt["spec"]["replicaSpecs"][0]["template"]["spec"]["containers"][0]["madeUp"] = True

    accepted, refused = complaints([job, spoilt])
    assert accepted is None
    assert "madeUp" in refused
