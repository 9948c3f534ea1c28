import json

import pytest

from hyperpod_graceful.manifests.manifest import read_manifest
from hyperpod_graceful.manifests.scalars import unquoted_value
from hyperpod_graceful.manifests.source import MAX_BYTES, decode
from hyperpod_graceful.model.errors import InputError
from tools.toolchain import ROOT

FIXTURES = ROOT / "tests/unit/fixtures/manifests"
TEXT = (FIXTURES / "direct.yaml").read_text()


def read(data):
    return read_manifest(decode("f", data if isinstance(data, bytes) else data.encode()))


JOB = read(TEXT).jobs[0].value
FORMS = {
    "CRLF": TEXT.replace("\n", "\r\n"),
    "a BOM": TEXT.encode("utf-8-sig"),
    "PowerShell's UTF-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": TEXT.encode("utf-16-be"),
    "joined files with a BOM each": "\ufeffkind: Secret\n\ufeff---\n" + TEXT,
    "empty documents": f"---\n---\n{TEXT}...\n---\n# nothing\n",
    "no last line break": TEXT.rstrip(),
    "tabs between words": TEXT.replace("replicas: 2", "replicas:\t2\t# two"),
    "JSON on one line": json.dumps(JOB, separators=(",", ":")),
    "JSON with tabs": json.dumps(JOB, indent="\t"),
    "JSON from jq": '{"kind": "Secret"}\n' + json.dumps(JOB),
    "JSON between dashes": '{"kind": "Secret"}\n---\n' + json.dumps(JOB),
    "a JSON array": json.dumps([JOB]),
    "a List": json.dumps({"kind": "List", "items": [{"kind": "Secret"}, JOB]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_job_is_the_same_however_it_is_saved(form):
    assert [job.value for job in read(FORMS[form]).jobs] == [JOB]


@pytest.mark.parametrize(
    ("word", "value"),
    {
        "yes": True,
        "Off": False,
        "y": True,
        "~": None,
        "0644": 420,
        "0x1F": 31,
        "1_000": 1000,
        "1e3": 1000.0,
        "089": 89.0,
        "1:30": "1:30",
        "2026-01-05": "2026-01-05",
        "yEs": "yEs",
        "_1": "_1",
    }.items(),
)
def test_an_unquoted_word_means_what_it_does_to_kubernetes(word, value):
    assert repr(unquoted_value(word)) == repr(value)


LAUGHS = "a0: &a0 [ha]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20))
BROKEN = [
    (TEXT.replace("  name: direct", "\tname: direct"), "f:5: this line is indented with a tab"),
    (TEXT.replace("  name: direct", "\u00a0\u00a0name: direct"), "f:5: .* no-break spaces"),
    (TEXT.replace("train.py", "train.py\t--fast"), "f:25: there is a tab within this line"),
    ("\n".join(line.strip() for line in TEXT.splitlines()), r"f:\d+: .* indentation"),
    (TEXT.replace("      replicas", "     replicas"), "f:15: this is not valid YAML .* indentation"),
    (
        TEXT.replace("  annotations:", "annotations:"),
        "f:6: annotations does not belong in the job's top level",
    ),
    (
        TEXT.replace("    hyperpod-graceful/gang", "  hyperpod-graceful/gang"),
        "f:8: .* does not belong in metadata",
    ),
    (TEXT.replace("    - name: workers", "      name: workers"), "f:13: spec.replicaSpecs must be a list"),
    (TEXT[: TEXT.index("          containers")], "f:17: .*template has no spec"),
    (TEXT.replace('"4"', '"4'), "f:10: .* is a quote, a bracket or a colon missing"),
    (TEXT + TEXT, 'f:34: "apiVersion" is already set on line 2'),
    (TEXT.replace("PyTorchJob", "PytorchJob"), "f:3: kind must be exactly HyperPodPyTorchJob"),
    (TEXT.replace("replicas: 2", "replicas: ${NODES}"), r'f:15: "\${NODES}" is an unexpanded placeholder'),
    (TEXT.replace("example.com/trainer:1", "$IMAGE"), r'f:20: "\$IMAGE" is an unexpanded placeholder'),
    (TEXT.replace("{name: tokenizer", "{name: ${NAME}"), "f:32: .* is a placeholder, fill it in"),
    (TEXT.replace("replicas: 2", "replicas: {{ .Values.nodes }}"), "f:15: .* `helm template`"),
    (TEXT.replace('"4"', '"{{ .Values.gpus }}"'), "f:10: .* `helm template`"),
    (TEXT.replace("node=4", "node={{ .Values.gpus }}"), "f:24: .* `helm template`"),
    ("{{- if .Values.on }}\n" + TEXT, "f:1: .* `helm template`"),
    ('{"kind": "List",\n"items": [,]}', "f:2: this is not valid JSON"),
    ('{\n  // a note\n  "kind": "List"}', "f:2: neither JSON nor YAML has comments"),
    (f"```yaml\n{TEXT}```", "f:1: this is a Markdown code fence"),
    (TEXT.replace("kind: ", "kind:\u00a0"), "f:3: .* no-break spaces"),
    ("a: 1\nb: *nowhere", "f:2: the alias"),
    ("a: &a [*a]", "f:1: the alias"),
    ("a:\n  <<: 3", "f:2: << merges only mappings"),
    (LAUGHS, "f:8: its aliases make this too large"),
    ("[" * 200, "f:1: this is nested more than 100 levels deep"),
    ('{"a":' * 100_000, "f:1: this JSON is nested too deeply"),
    ("Error from server (NotFound)", "f:1: this is plain text"),
    ("a: 1\nb: \x1b[0m", "f:2: the control character U.001B"),
    ('a: "\\UFFFFFFFF"', "escape is not valid"),
    ("a: 1\nb: für".encode("cp1252"), "f:2: this is not UTF-8 or UTF-16"),
    (b"#" * (MAX_BYTES + 1), "larger than the limit of 3 MiB"),
]


@pytest.mark.parametrize(("data", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_file_gets_its_cause_and_line(data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def test_a_place_is_followed_through_merges_and_aliases():
    manifest = read((FIXTURES / "anchors.yaml").read_text())
    path = ("spec", "replicaSpecs", 2, "template", "spec", "containers", 1, "env", 0, "value")
    assert manifest.line(manifest.jobs[0], path) == 19
