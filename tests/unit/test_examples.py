import pytest
import yaml

from hyperpod_graceful.lint import check_job
from tools.toolchain import ROOT


@pytest.mark.parametrize("name", ["quickstart", "preemptible"])
def test_the_example_jobs_have_no_findings(name):
    assert check_job(yaml.safe_load((ROOT / f"manifests/{name}.yaml").read_text())) == []
