import json
import re
from importlib.metadata import version

import pytest
import yaml

from hyperpod_graceful.cli.main import main
from hyperpod_graceful.injection import pod as injection
from hyperpod_graceful.model.settings import Settings, resolve
from hyperpod_graceful.model.sidecar import SidecarSpec
from tools.toolchain import ROOT

FIXTURES = ROOT / "tests/unit/fixtures/manifests"
NAMES = sorted(file.name for file in FIXTURES.iterdir())
IMAGE = "example.com/hyperpod-graceful:1"


def fixture(name):
    return (FIXTURES / name).read_text(encoding="utf-8")


@pytest.fixture
def inject(tmp_path, capsysbinary):
    def run(data, options=("--image", IMAGE), code=0):
        (file := tmp_path / "job").write_bytes(data if isinstance(data, bytes) else data.encode())
        assert main(["inject", str(file), *options]) == code
        out, err = capsysbinary.readouterr()
        return out.decode(), err.decode()

    return run


def annotations(owner):
    return (owner.get("metadata") or {}).get("annotations", {})


@pytest.mark.parametrize("name", NAMES)
def test_the_output_means_each_template_injected_by_itself_and_nothing_else(inject, name):
    out, _ = inject(fixture(name))
    out = re.sub(r"(LINK_SECRET\W+value\W+)[0-9a-f]{32}", r"\1digest", out)
    expected = json.loads(json.dumps(list(yaml.safe_load_all(fixture(name)))))  # with nothing shared
    for job in (item for document in expected for item in document.get("items", [document])):
        for group in job.get("spec", {}).get("replicaSpecs", []):
            settings, _ = resolve([annotations(group["template"]), annotations(job)], Settings(enabled=True))
            run_id = f"default/{job['metadata']['name']}"
            group["template"] = injection.inject(
                group["template"], settings, SidecarSpec(IMAGE), run_id=run_id, link_secret="digest"
            ).pod
    assert list(yaml.safe_load_all(out)) == expected


@pytest.mark.parametrize("name", NAMES)
def test_it_is_a_no_op_on_its_own_output(inject, name):
    once, _ = inject(fixture(name))
    twice, err = inject(once, options=())
    assert twice == once != fixture(name)
    assert "it already has the sidecar" in err


def test_a_file_in_block_style_only_gains_lines(inject):
    out, _ = inject(fixture("direct.yaml"))
    remaining = iter(out.splitlines())
    assert all(line in remaining for line in fixture("direct.yaml").splitlines())


def test_other_documents_stay_byte_for_byte(inject):
    out, _ = inject(fixture("shell.yaml"))
    assert out.split("---")[0] == fixture("shell.yaml").split("---")[0]


def test_an_alias_stays_where_it_is_still_right(inject):
    out, _ = inject(fixture("anchors.yaml"))
    assert "template: *template" in out and "<<: *first" in out
    assert "*env" not in out and "*pod" not in out


def test_json_gives_json_with_the_same_indentation(inject):
    out, _ = inject(fixture("job.json"))
    assert out == json.dumps(json.loads(out), indent=4) + "\n"


def test_a_file_from_powershell_gives_utf_8_with_its_line_endings(inject):
    plain, _ = inject(fixture("shell.yaml"))
    out, _ = inject(fixture("shell.yaml").replace("\n", "\r\n").encode("utf-16"))
    assert out == plain.replace("\n", "\r\n")


def test_a_disabled_job_is_left_alone_and_said_to_be(inject):
    text = fixture("direct.yaml").replace("gang: 'true'", "enabled: 'off'")
    out, err = inject(text)
    assert out == text
    assert "job:16: this template is left as it is: hyperpod-graceful/enabled turns it off" in err


def test_the_default_image_comes_with_a_note(inject):
    out, err = inject(fixture("direct.yaml"), options=())
    assert f"image: hyperpod-graceful:{version('hyperpod-graceful')}\n" in out
    assert "the cluster must be able to pull it" in err


@pytest.mark.parametrize(
    ("metadata", "options", "run_id"),
    [
        ("name: direct", (), "default/direct"),
        ("name: direct", ("-n", "team"), "team/direct"),
        ("name: direct\n  namespace: own", ("-n", "team"), "own/direct"),
    ],
)
def test_the_default_run_id_is_the_jobs_namespace_and_name(inject, metadata, options, run_id):
    text = (
        fixture("direct.yaml").replace("gang: 'true'", "checkpoint: auto").replace("name: direct", metadata)
    )
    (trainer,) = yaml.safe_load(inject(text, options)[0])["spec"]["replicaSpecs"][0]["template"]["spec"][
        "containers"
    ]
    assert {"name": "HYPERPOD_GRACEFUL_RUN_ID", "value": run_id} in trainer["env"]


def test_a_job_with_a_generated_name_needs_a_run_id_to_checkpoint(inject):
    text = fixture("direct.yaml").replace("name: direct", "generateName: direct-")
    assert inject(text)[0]
    out, err = inject(text.replace("gang: 'true'", "checkpoint: auto"), code=2)
    assert out == "" and "set hyperpod-graceful/run-id" in err


def test_another_format_holds_the_same_documents(inject):
    documents = list(yaml.safe_load_all(inject(fixture("shell.yaml"))[0]))
    assert (
        json.loads(inject(fixture("shell.yaml"), ("--image", IMAGE, "-o", "json"))[0])["items"] == documents
    )
    as_yaml, _ = inject(fixture("job.json"), ("--image", IMAGE, "-o", "yaml"))
    assert yaml.safe_load(as_yaml) == json.loads(inject(fixture("job.json"))[0])
    assert "\nkind: " in as_yaml


def test_each_warning_goes_to_stderr_once(inject):
    assert inject(fixture("direct.yaml"))[1] == ""
    assert inject(fixture("shell.yaml"))[1].count("did you mean hyperpod-graceful/drain-timeout?") == 1
    assert inject(fixture("hooks.yaml"))[1].count("has an HTTP preStop hook") == 1


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("kind: Secret\n", (), "there is no HyperPodPyTorchJob"),
        (fixture("direct.yaml"), ("--image", ""), "is not the name of an image"),
        (fixture("direct.yaml").replace("- name: trainer", "- tty: true"), (), "job:19: "),
        (fixture("hooks.yaml").replace("value: /app", "value: 1"), (), "job:25: PYTHONPATH"),
    ],
    ids=["no job", "an empty image", "a container with no name", "a number as PYTHONPATH"],
)
def test_bad_input_exits_2_and_prints_no_manifest(inject, text, options, message):
    out, err = inject(text, options, code=2)
    assert out == "" and message in err
