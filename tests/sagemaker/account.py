"""A folder that stands in for an AWS account, and scripts run against it through offline.py."""

import json
import subprocess
from pathlib import Path

from tests.sagemaker.environments import python_of
from tools.toolchain import ROOT

HERE = Path(__file__).parent
ROLE = "arn:aws:iam::123456789012:role/training"
BUCKET = "example-bucket"


class Account:
    def __init__(self, folder):
        self.folder = folder

    def run(self, environment, script, *arguments, **variables):
        # Nothing is inherited, so the credentials, profiles and proxies of whoever runs this stay out.
        variables = {
            "PATH": "/usr/bin:/bin",
            "HOME": self.folder,
            "TMPDIR": self.folder,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-west-2",
            "AWS_EC2_METADATA_DISABLED": "true",
            "SAGEMAKER_USER_CONFIG_OVERRIDE": HERE / "sdk-config.yaml",
            "SAGEMAKER_VALIDATE_ROLE": "false",  # the role does not exist
            "MLFLOW_DISABLE_TELEMETRY": "true",  # sagemaker-train brings mlflow
            **variables,
        }
        command = [python_of(environment), HERE / "offline.py", self.folder, script, *arguments]
        return subprocess.run(command, env=variables, cwd=self.folder, capture_output=True, text=True)

    def run_example(self, environment, name, *flags):
        script = ROOT / "examples/sagemaker" / name
        result = self.run(environment, script, "--role", ROLE, "--bucket", BUCKET, *flags)
        assert self.refused() == [], result.stderr
        return result

    def request(self, operation):
        """The body that the SDK would have sent, or None if it never got that far."""
        saved = self.folder / f"{operation}.json"
        return json.loads(saved.read_text()) if saved.exists() else None

    def refused(self):
        log = self.folder / "refused.log"
        return log.read_text().splitlines() if log.exists() else []
