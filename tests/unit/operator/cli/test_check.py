import io
import json
import re
from pathlib import Path

import pytest

from hyperpod_graceful.cli.main import main
from tools.toolchain import ROOT

FIXTURES = ROOT / "tests/unit/fixtures/manifests"


@pytest.fixture(autouse=True)
def among_the_fixtures(monkeypatch):
    monkeypatch.chdir(FIXTURES)


def test_a_sound_job_exits_0_with_one_line(capsys):
    assert main(["check", "direct.yaml"]) == 0
    assert capsys.readouterr() == ("1 job checked: 0 errors, 0 warnings\n", "")


def test_warnings_exit_0_and_name_their_file_and_line(capsys):
    assert main(["check", "anchors.yaml", "exported.yaml", "job.json"]) == 0
    places = re.findall(r"^(\S+): warning (\S+):", capsys.readouterr().out, re.MULTILINE)
    assert places == [("exported.yaml:28", "pods-keep-gpus"), ("job.json:28", "nnodes-mismatch")]


def test_an_error_exits_1_and_json_holds_every_finding(capsys):
    assert main(["check", "-o", "json", "shell.yaml"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["jobs"], report["errors"], report["warnings"]) == (1, 1, 2)
    assert report["findings"][0] == {
        "file": "shell.yaml",
        "line": 32,
        "job": "shell",
        "path": "spec.replicaSpecs[0].template.spec.containers[0].args[0]",
        "code": "too-many-ranks",
        "level": "error",
        "cause": "--nproc_per_node is 8, but the container's nvidia.com/gpu is 4: some ranks have no GPU",
        "fix": "set --nproc_per_node to 4, or nvidia.com/gpu to 8",
    }


@pytest.mark.parametrize(
    ("word", "code"), [("yes", 1), ("on", 1), ("0644", 1), ("'on'", 0), ("2026-01-05", 0)]
)
def test_an_annotation_on_standard_input_is_read_as_kubernetes_reads_it(word, code, monkeypatch, capsys):
    text = Path("direct.yaml").read_text().replace("  annotations:\n", f"  annotations:\n    note: {word}\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert main(["check", "-"]) == code
    assert ("<stdin>:7: error unquoted-annotation" in capsys.readouterr().out) == bool(code)


def test_an_unreadable_file_exits_2_and_the_others_are_still_checked(capsys):
    assert main(["check", "missing.yaml", "shell.yaml"]) == 2
    out, err = capsys.readouterr()
    assert "too-many-ranks" in out
    assert err == "hyperpod-graceful: missing.yaml: No such file or directory\n"


def test_a_file_with_no_job_exits_2_unless_another_file_has_one(tmp_path, capsys):
    (other := tmp_path / "other.yaml").write_text("kind: TFJob\n")
    assert main(["check", str(other)]) == 2
    assert "there is no HyperPodPyTorchJob" in capsys.readouterr().err
    assert main(["check", str(other), "direct.yaml"]) == 0
