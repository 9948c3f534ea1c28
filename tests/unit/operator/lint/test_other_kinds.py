"""`check` and `inject` on the kinds of job that have no agent."""

import json

import pytest
import yaml

from hyperpod_graceful.cli.main import main
from hyperpod_graceful.kinds import KINDS as KINDS_BY_NAME
from hyperpod_graceful.lint import check_job
from hyperpod_graceful.model.findings import path_text
from hyperpod_graceful_patch import variables
from tests.support.jobs import ours
from tools.toolchain import ROOT

ON, GANG = ours(enabled="true"), ours(enabled="true", gang="true")
TORCHRUN = "torchrun --nnodes=8 --nproc_per_node=4 train.py"
FSX = {"name": "fsx", "persistentVolumeClaim": {"claimName": "fsx"}}
IGNORE_EVICTION = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}


def pod(script=TORCHRUN, volume=FSX, restart="Never"):
    container = {
        "name": "pytorch",
        "command": ["bash", "-c", script],
        "resources": {"limits": {"nvidia.com/gpu": 4}},
        "volumeMounts": [{"name": "fsx", "mountPath": "/fsx"}],
    }
    return {"spec": {"restartPolicy": restart, "containers": [container], "volumes": [volume]}}


def body(version, kind, annotations, spec):
    metadata = {"name": "llama", "annotations": annotations}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def indexed(template=None, annotations=GANG, pods=8, **spec):
    size = {"completionMode": "Indexed", "completions": pods, "parallelism": pods}
    return body("batch/v1", "Job", annotations, {**size, "template": template or pod(), **spec})


def job_set(template=None, annotations=GANG, policy=None, **spec):
    child = {"metadata": {"labels": {"a": "b"}}, "spec": indexed(template, **spec)["spec"]}
    parts = {"replicatedJobs": [{"name": "workers", "template": child}]}
    policy = {"failurePolicy": policy} if policy else {}
    return body("jobset.x-k8s.io/v1alpha2", "JobSet", annotations, parts | policy)


def pytorch(template=None, annotations=GANG, restart="OnFailure", **spec):
    workers = {"replicas": 8, "restartPolicy": restart, "template": template or pod()}
    return body(
        "kubeflow.org/v1", "PyTorchJob", annotations, {"pytorchReplicaSpecs": {"Worker": workers}, **spec}
    )


def train_job(template=None, annotations=GANG, **trainer):
    (container,) = (template or pod())["spec"]["containers"]
    trainer |= {"command": container["command"], "resourcesPerNode": container["resources"], "numNodes": 8}
    spec = {"runtimeRef": {"name": "torch-distributed"}, "annotations": {"a": "b"}, "trainer": trainer}
    return body("trainer.kubeflow.org/v1alpha1", "TrainJob", annotations, spec)


WITH_TEMPLATES = [indexed, job_set, pytorch]
KINDS = [*WITH_TEMPLATES, train_job]


def found(job):
    """The codes, with a ! on errors."""
    return [each.code + "!" * (each.level == "error") for each in check_job(job)]


def rules(*each):
    return {"podFailurePolicy": {"rules": list(each)}}


def on_exit(action, operator, *codes):
    return {"action": action, "onExitCodes": {"operator": operator, "values": list(codes)}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (TORCHRUN, []),
        ("python train.py; aws s3 sync /fsx s3://bucket", []),
        ("torchrun --nnodes=1:8 --nproc_per_node=gpu train.py && echo done", []),
        ("torchrun --nproc_per_node=$GPUS train.py", []),
        ("torchrun --nproc_per_node=8 train.py", ["too-many-ranks!"]),
        ("python -m torch.distributed.run --nproc-per-node 2 train.py; python score.py", ["idle-gpus"]),
        ("exec deepspeed --num_gpus 2 train.py", ["idle-gpus"]),
        (f"{TORCHRUN} 2>&1 | tee log", ["pipe-hides-failure"]),
        ("uv run accelerate launch train.py |& grep loss | tee log", ["pipe-hides-failure"]),
        ("./train.sh | python stamp.py", ["pipe-hides-failure"]),
        (f"set -euo pipefail; {TORCHRUN} | tee log", []),
        (f"{TORCHRUN} | tee log; exit ${{PIPESTATUS[0]}}", []),
        (f"pip install x | tail -1; {TORCHRUN} > >(tee log)", []),
    ],
)
def test_ranks_and_pipes_are_checked_and_the_agent_is_not_missed(kind, script, expected):
    assert found(kind(pod(script))) == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("script", "differs"),
    [
        ("torchrun --nnodes=4 --nproc_per_node=4 train.py", True),
        ("torchrun --nnodes 16 --nproc_per_node=4 train.py", True),
        ("torchrun --nnodes=2:4 --nproc_per_node=4 train.py", True),
        ("torchrun --nnodes=4:16 --nproc_per_node=4 train.py", False),
        ("torchrun --nnodes=$NODES --nproc_per_node=4 train.py", False),
        ("accelerate launch --num_machines 2 train.py", True),
        ("uv run accelerate launch --num-machines=8 train.py", False),
    ],
)
def test_the_launchers_nodes_must_be_the_jobs_pods(kind, script, differs):
    assert found(kind(pod(script))) == ["nnodes-mismatch"] * differs


def test_one_node_is_a_sweep_in_a_job_and_a_mistake_where_the_controller_joins_the_pods():
    alone = pod("torchrun --nnodes=1 --nproc_per_node=4 train.py")
    assert found(indexed(alone)) == found(job_set(alone)) == []
    assert found(pytorch(alone)) == found(train_job(alone)) == ["nnodes-mismatch"]


def test_a_master_counts_as_a_node_and_an_elastic_job_may_differ():
    job = pytorch(pod(TORCHRUN.replace("=8", "=9")))
    assert (
        found({**job, "spec": {**job["spec"], "elasticPolicy": {"minReplicas": 8, "maxReplicas": 9}}}) == []
    )
    groups = job["spec"]["pytorchReplicaSpecs"]
    groups["Master"] = {"template": groups["Worker"]["template"]}
    assert found(job) == []
    groups["Worker"]["replicas"] = 9
    assert set(found(job)) == {"nnodes-mismatch"}


def test_the_jobs_own_field_gives_the_ranks_where_the_command_does_not():
    bare = pod("torchrun train.py")
    assert found(indexed(bare)) == found(job_set(bare)) == ["single-process"]
    assert found(pytorch(bare)) == found(train_job(bare)) == found(pytorch(nprocPerNode="8")) == []
    assert found(pytorch(bare, elasticPolicy={"nProcPerNode": 2})) == ["idle-gpus"]
    assert found(pytorch(pod("./start.sh"), nprocPerNode="8")) == ["too-many-ranks"]
    (finding,) = check_job(train_job(bare, numProcPerNode=8))
    assert (finding.level, path_text(finding.path)) == ("error", "spec.trainer.numProcPerNode")


@pytest.mark.parametrize("kind", WITH_TEMPLATES)
@pytest.mark.parametrize(
    ("option", "volume", "dies"),
    [
        ("--output_dir /fsx/run", FSX, False),
        ("--output_dir=./run", FSX, False),
        ("--output_dir=/fsxx/run", FSX, True),
        ("--checkpoint-file=/fsx/last.pt", {"name": "fsx", "emptyDir": {}}, True),
        ("--checkpoint_dir=./run", {"name": "fsx", "hostPath": {"path": "/mnt/k8s-disks/0"}}, True),
        ("--output_dir=s3://bucket/run", {"name": "fsx", "emptyDir": {}}, False),
        ("--output_dir=$OUT", {"name": "fsx", "emptyDir": {}}, False),
    ],
)
def test_an_output_folder_must_outlive_the_pod(kind, option, volume, dies):
    assert found(kind(pod(f"{TORCHRUN} {option}", volume))) == ["output-dies-with-pod"] * dies


def test_a_folder_gets_one_finding_and_none_where_the_volumes_are_in_a_runtime():
    lost, saving = pod(f"{TORCHRUN} --output_dir=/tmp/run"), ours(enabled="true", checkpoint="auto")
    assert found(indexed(lost, saving)) == ["checkpoint-folder-not-shared"]
    assert found(train_job(lost, saving)) == found(train_job(lost)) == []


FAIL_ON_BACKOFF = {"action": "FailJobSet", "onJobFailureReasons": ["BackoffLimitExceeded"]}


def on_message(action, pattern, *pod_rules, maxRestarts=3):
    rule = {"action": action, "onJobFailureMessagePatterns": [pattern]}
    return job_set(backoffLimit=0, policy={"maxRestarts": maxRestarts, "rules": [rule]}, **rules(*pod_rules))


@pytest.mark.parametrize(
    ("job", "place"),
    [
        (indexed(backoffLimit=0), "backoffLimit"),
        (indexed(backoffLimit=1), None),
        (indexed(backoffLimit=0, **rules(IGNORE_EVICTION)), None),
        (indexed(backoffLimit=0, **rules(on_exit("Ignore", "In", 143))), None),
        (indexed(backoffLimitPerIndex=0), "backoffLimitPerIndex"),
        (indexed(**rules(on_exit("FailJob", "NotIn", 137), IGNORE_EVICTION)), "rules[0]"),
        (indexed(**rules(IGNORE_EVICTION, on_exit("FailJob", "NotIn", 137))), None),
        (indexed(annotations=ON, **rules(IGNORE_EVICTION, on_exit("FailJob", "In", 1))), "rules[1]"),
        (indexed(pod(TORCHRUN.replace("=8", "=7")), ON, pods=7), "backoffLimit"),
        (indexed(pod(TORCHRUN.replace("=8", "=6")), ON, pods=6), None),
        (indexed(annotations=ON, backoffLimitPerIndex=1), None),
        (indexed(pod(restart="OnFailure"), ON, backoffLimit=7), "backoffLimit"),
        (indexed(pod(restart="OnFailure"), ON, backoffLimit=8), None),
        (indexed(pod("torchrun --max-restarts=3 --nnodes=8 --nproc_per_node=4 train.py"), ON), None),
        (indexed(pod("torchrun --standalone --nproc_per_node=4 train.py"), ON), None),
        (job_set(backoffLimit=0), "template.spec.backoffLimit"),
        (job_set(backoffLimit=0, policy={"maxRestarts": 3}), None),
        (job_set(backoffLimit=0, policy={"maxRestarts": 3, "rules": [FAIL_ON_BACKOFF]}), "backoffLimit"),
        (job_set(backoffLimit=0, policy={"rules": [{"action": "RestartJobSetAndIgnoreMaxRestarts"}]}), None),
        (on_message("FailJobSet", "backoff limit$"), "backoffLimit"),
        (on_message("FailJobSet", "exit code 42"), None),
        (on_message("RestartJobSet", "exit code 42", maxRestarts=0), "backoffLimit"),
        (on_message("FailJobSet", "exit code 14[0-9]", on_exit("FailJob", "In", 143)), "rules[0]"),
        (on_message("FailJobSet", "exit code 42", on_exit("FailJob", "In", 42, 143)), None),
        (
            on_message("FailJobSet", "condition DisruptionTarget", {**IGNORE_EVICTION, "action": "FailJob"}),
            "rules[0]",
        ),
        (on_message("FailJobSet", "(.*)*x"), None),  # Python would never finish matching this.
        (on_message("FailJobSet", r"\pL"), None),  # Only Go can read this.
        (pytorch(restart="Never"), "Worker.restartPolicy"),
        (pytorch(restart="ExitCode"), None),
        (pytorch(restart="ExitCode", annotations=ON), "Worker.restartPolicy"),
        (pytorch(runPolicy={"backoffLimit": 7}), None),
        (pytorch(annotations=ON, runPolicy={"backoffLimit": 7}), "runPolicy.backoffLimit"),
        (pytorch(annotations=ON, runPolicy={"backoffLimit": 7}, elasticPolicy={"maxRestarts": 100}), None),
    ],
)
def test_retry_rules_must_outlast_one_eviction(job, place):
    findings = check_job(job)
    assert [(each.code, each.level) for each in findings] == [("eviction-fails-job", "error")] * bool(place)
    assert all(path_text(each.path).endswith(place) and "..." not in each.one_line() for each in findings)


@pytest.fixture
def command(tmp_path, capsys):
    def run(name, text, *flags):
        (tmp_path / "job.yaml").write_text(text if isinstance(text, str) else yaml.safe_dump(text))
        code = main([name, str(tmp_path / "job.yaml"), *flags])
        return (code, *capsys.readouterr())

    return run


def test_retry_rules_fail_the_check_only_once_the_job_is_enabled(command):
    assert command("check", indexed(backoffLimit=0))[0] == 1
    code, out, _ = command("check", indexed(backoffLimit=0, annotations={}))
    assert code == 0 and "warning eviction-fails-job" in out


@pytest.mark.parametrize("kind", WITH_TEMPLATES)
def test_an_injected_job_has_the_same_findings_and_is_not_injected_again(kind, command):
    job = kind(pod("torchrun --nproc_per_node=2 train.py | tee log"))
    injected = command("inject", job)[1]
    assert "launch.sh" in injected and command("inject", injected)[1] == injected
    assert found(yaml.safe_load(injected)) == found(job) == ["pipe-hides-failure", "idle-gpus"]


def trainers_variables(injected):
    templates = [
        each["template"] for each in yaml.safe_load(injected)["spec"]["pytorchReplicaSpecs"].values()
    ]
    return [{e["name"]: e.get("value") for e in each["spec"]["containers"][0]["env"]} for each in templates]


def test_inject_gives_a_jobs_pods_one_secret_that_lasts_until_its_templates_change(command):
    def secrets(script=TORCHRUN, workers=8):
        job = pytorch(pod(script))
        job["spec"]["pytorchReplicaSpecs"]["Worker"]["replicas"] = workers
        job["spec"]["pytorchReplicaSpecs"]["Master"] = {"template": pod("torchrun master.py")}
        return [each[variables.LINK_SECRET] for each in trainers_variables(command("inject", job)[1])]

    first, second = secrets()
    assert first == second and len(first) == 32
    assert secrets(workers=2) == [first, first] != secrets("torchrun other.py")


def test_inject_has_a_timed_out_drain_exit_as_stock_under_exit_code(command):
    (found,) = trainers_variables(command("inject", pytorch(restart="ExitCode"))[1])
    assert found[variables.TIMED_OUT_EXIT] == "137"


@pytest.mark.parametrize("annotations", [ON, {}])
def test_a_plain_job_of_one_pod_is_checked_and_injected(command, annotations):
    job = body("batch/v1", "Job", annotations, {"template": pod("torchrun --nproc_per_node=8 train.py")})
    assert "too-many-ranks" in command("check", job)[1]
    injected = command("inject", job)[1]
    assert "launch.sh" in injected and KINDS_BY_NAME["Job"].covers(yaml.safe_load(injected))


def test_a_plain_job_that_shows_no_sign_of_training_is_left_alone(command):
    template = {"spec": {"containers": [{"name": "copy", "command": ["aws", "s3", "sync"]}]}}
    helper = body("batch/v1", "Job", {}, {"template": template})
    assert "hyperpod-graceful/enabled" in command("check", helper)[2]
    assert next(yaml.safe_load_all(command("inject", yaml.safe_dump_all([helper, pytorch()]))[1])) == helper


def test_a_job_sets_settings_may_stand_on_one_of_its_jobs(command):
    job = job_set(annotations=ON, backoffLimit=9)
    job["spec"]["replicatedJobs"][0]["template"]["metadata"]["annotations"] = ours(
        drain_timeout="77", gnag=""
    )
    assert "terminationGracePeriodSeconds: 82" in command("inject", job)[1]
    findings = json.loads(command("check", job, "-o", "json")[1])["findings"]
    assert [each["code"] for each in findings] == ["unknown-annotation", "drain-without-gang"]
    assert all(each["path"].startswith("spec.replicatedJobs[0].template.metadata") for each in findings)


def test_inject_says_that_a_train_job_needs_the_webhook(command):
    code, out, err = command("inject", train_job())
    assert (code, yaml.safe_load(out)) == (0, train_job()) and "needs our webhook" in err


def test_placeholders_are_kept_and_what_depends_on_them_is_not_checked(command):
    text = yaml.safe_dump(pytorch(pod("torchrun --nproc_per_node=$GPUS train.py | tee log")))
    text = text.replace("replicas: 8", "replicas: $NODES").replace("gpu: 4", "gpu: ${GPUS}")
    code, out, err = command("check", text)
    assert code == 0 and "0 errors, 1 warning" in out and "has placeholders" in err

    def filled(text):
        return text.replace("$NODES", "8").replace("${GPUS}", "4")

    # The link's secret is a digest of the templates as they are given.
    early, late = filled(command("inject", text)[1]), command("inject", filled(text))[1]
    secrets = [trainers_variables(each)[0][variables.LINK_SECRET] for each in (early, late)]
    assert early.replace(*secrets) == late
    assert "helm template" in command("check", text.replace("$NODES", '"{{ .Values.nodes }}"'))[2]


def test_several_pods_with_no_index_and_lost_indentation_are_refused_with_the_cause(command):
    code, _, err = command("check", indexed(completionMode="NonIndexed"))
    assert code == 2 and "completionMode: Indexed" in err
    broken = pytorch()
    broken["spec"]["pytorchReplicaSpecs"] = {"worker": {"template": pod()["spec"]}}
    code, _, err = command("inject", broken)
    assert code == 2 and "check the indentation" in err


@pytest.mark.parametrize("kind", KINDS)
def test_a_field_of_any_wrong_type_raises_nothing(kind):
    job = kind(annotations=ON, **({} if kind in (pytorch, train_job) else rules(on_exit("FailJob", "In", 1))))

    def slots(owner):
        for key, value in list(owner.items() if isinstance(owner, dict) else enumerate(owner)):
            yield owner, key, value
            if isinstance(value, dict | list):
                yield from slots(value)

    job = json.loads(json.dumps(job))  # Its annotations and its volume are shared with other tests.
    for owner, key, value in slots(job):
        for wrong in (None, [[]], {"a": {}}, "x", 0):
            owner[key] = wrong
            assert all(len(each.one_line()) <= 250 for each in check_job(job))
        owner[key] = value


@pytest.mark.parametrize("name", ["job", "indexed-job", "job-set", "pytorch-job", "train-job"])
def test_each_shipped_manifest_saves_to_a_shared_volume_and_has_no_findings(name, command):
    text = (ROOT / f"manifests/{name}.yaml").read_text()
    assert "hyperpod-graceful/checkpoint: auto" in text and "persistentVolumeClaim" in text
    assert command("check", text) == (0, "1 job checked: 0 errors, 0 warnings\n", "")
