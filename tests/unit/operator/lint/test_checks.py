import copy
import subprocess
import sys

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from hyperpod_graceful.injection import pod as injection
from hyperpod_graceful.lint import check_job
from hyperpod_graceful.model.findings import Finding
from hyperpod_graceful.model.settings import Settings
from hyperpod_graceful.model.sidecar import SidecarSpec

CONTAINER = ("spec", "replicaSpecs", 0, "template", "spec", "containers", 0)
ON = Settings(enabled=True)
RIGHT = "hyperpodrun --nproc_per_node=4 train.py"
TOO_MANY = "hyperpodrun --nproc_per_node=8 train.py"


def job(command=RIGHT, gpus=4, replicas=2, env=None, annotations=None, **spec):
    container = {
        "name": "trainer",
        "command": command.split() if isinstance(command, str) else command,
        "env": [{"name": name, "value": value} for name, value in (env or {}).items()],
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
    }
    group = {"replicas": replicas, "template": {"spec": {"containers": [container]}}}
    annotations = {f"hyperpod-graceful/{key}": value for key, value in (annotations or {}).items()}
    return {"metadata": {"annotations": annotations}, "spec": {"replicaSpecs": [group], **spec}}


def script(text, **more):
    return job(["/bin/sh", "-c", text], **more)


def template(value):
    return value["spec"]["replicaSpecs"][0]["template"]


def trainer(value):
    return template(value)["spec"]["containers"][0]


def found(value, inherited=(), defaults=ON):
    """The codes, with a ! on errors."""
    return [f.code + "!" * (f.level == "error") for f in check_job(value, inherited, defaults)]


@pytest.mark.parametrize(
    "command",
    [
        "hyperpodrun --nproc-per-node 8 train.py",
        "/opt/conda/bin/hyperpodrun --nproc=8 train.py",
        "python3.11 -u -m hyperpod_elastic_agent.run --nproc_per_node 8 train.py",
        "python /usr/local/bin/hyperpodrun --nproc_per_node 8 train.py",
        "hyperpodrun --nproc_per_node=4 --nproc_per_node=8 train.py",
        "hyperpodrun --tee 3 -r 3 --inprocess-restart --log_dir /tmp -m --nproc_per_node=8 train",
        "hyperpodrun --standalone --nproc_per_node=8 train.py --nproc_per_node=4",
        "hyperpodrun --nproc_per_node=$(RANKS) train.py",
        "env A=b uv run --python python3.11 hyperpodrun --nproc_per_node=8 train.py",
        "env PET_NPROC_PER_NODE=8 hyperpodrun train.py",
        ["bash", "-lc", TOO_MANY],
        ["bash", "-euo", "pipefail", "-c", TOO_MANY],
        ["bash", "--login", "-c", "--", TOO_MANY],
    ],
)
def test_the_number_of_ranks_is_read_however_the_agent_is_called(command):
    assert found(job(command, env={"EIGHT": "8", "RANKS": "$(EIGHT)"})) == ["too-many-ranks!"]


@pytest.mark.parametrize(
    "text",
    [
        "exec hyperpodrun \\\n  --nproc_per_node=8 \\\n  train.py",
        f"# it's not torchrun\ncd /app && \\\n\nA=1 B='x y' {TOO_MANY} 2>&1 | tee log # done",
        "hyperpodrun >log 2> errors --nproc_per_node '8' train.py",
        f"{TOO_MANY} > >(tee log) 2>&1",
        'hyperpodrun --log_dir "$LOGS" --nproc_per_node="${RANKS}" train.py',
        "export N=8; hyperpodrun --nproc_per_node=$N train.py",
        "hyperpodrun --nproc_per_node=$(RANKS) $FOLDER/train.py",
        'ARGS="--tee 3 --nproc_per_node=8"\nhyperpodrun $ARGS train.py',
        "PET_NPROC_PER_NODE=8 hyperpodrun train.py",
        f"env | sort | head\n{TOO_MANY} > log",
        f"cat <<END; {TOO_MANY}\nnotes\nEND",
        f"export IP=${{IP:-$(ip addr | grep \"inet (\" | awk '{{print $2}}')}}; {TOO_MANY}",
        f"cat <<'END' >notes\n{RIGHT} isn't run\nEND\n{TOO_MANY}",
        f"LIST=(a b); for x in a b; do echo $x; done; case $x in a) ls;; *) pwd;; esac; {TOO_MANY}",
        f"stop() {{ echo bye; }}; trap stop TERM; {TOO_MANY} & wait",
        f"conda run -n train bash -c '{TOO_MANY}'",
        f"hyperpodrun --help; which hyperpodrun; torchrun prepare.py; {TOO_MANY}",
    ],
)
def test_the_agent_is_found_in_a_shell_script(text):
    assert found(script(text, env={"RANKS": "8"})) == ["too-many-ranks!"]


@pytest.mark.parametrize(
    "text",
    [
        "/app/start.sh 2>&1 | tee log",
        "hyperpodrun --nproc_per_node=$(nvidia-smi -L | wc -l) train.py",
        "hyperpodrun --nproc_per_node=$FROM_THE_IMAGE --nnodes=$NNODES train.py",
        "hyperpodrun $OPTIONS train.py",
        'hyperpodrun "${OPTIONS[@]}" train.py',
        "source env.sh; hyperpodrun --nproc_per_node=$RANKS train.py",
        "if [ -f small ]; then RANKS=4; fi; hyperpodrun --nproc_per_node=$RANKS train.py",
        "[ -f big ] && N=8; hyperpodrun --nproc_per_node=$N train.py",
        f"if [ -f big ]; then {TOO_MANY}; else {RIGHT}; fi",
        f'if [ -n "$NNODES" ]; then {RIGHT}; else torchrun train.py; fi',
        "torchrun prepare.py && ./start.sh",
        "python prepare.py && bash start.sh",
        "pip install torchrun; conda install python",
        "echo torchrun train.py",
        f"profile -- {RIGHT}; python report.py",
        "torchrun 'train.py",
    ],
)
def test_what_the_manifest_does_not_show_is_not_reported(text):
    assert found(script(text, env={"RANKS": "8"})) == []


def test_what_is_likely_but_not_certain_is_only_a_warning():
    entrypoint = job(None)
    trainer(entrypoint)["args"] = ["torchrun", "train.py"]
    assert found(entrypoint) == ["torchrun-launcher"]
    assert found(script("hyperpodrun --nproc_per_node=8 $MORE train.py")) == ["too-many-ranks"]
    assert found(job("/app/start.sh", nprocPerNode="8")) == ["too-many-ranks"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (job(nprocPerNode="4"), []),
        (job("torchrun --nproc_per_node=4 train.py"), ["torchrun-launcher!"]),
        (job("python -m torch.distributed.run train.py"), ["torchrun-launcher!"]),
        (script("pip install . && torchrun train.py | tee log; echo done"), ["torchrun-launcher!"]),
        (job("python train.py"), ["bare-python"]),
        (job("hyperpodrun --nproc_per_node=2 train.py"), ["idle-gpus"]),
        (job("hyperpodrun train.py"), ["single-process"]),
        (job("hyperpodrun train.py", gpus=0, nprocPerNode="4"), ["single-process"]),
        (job("hyperpodrun train.py", gpus=1, nprocPerNode="1"), []),
        (job("hyperpodrun train.py", env={"PET_NPROC_PER_NODE": "4"}), []),
        (job("hyperpodrun --nproc_per_node=auto train.py", nprocPerNode="4"), []),
        (job("hyperpodrun --nproc_per_node=cpu train.py", nprocPerNode="auto"), []),
        (job(TOO_MANY, gpus="0"), []),
        (job(TOO_MANY, gpus=None), []),
        (job(nprocPerNode="2"), ["nproc-mismatch"]),
        (job("hyperpodrun --nproc_per_node=$(NPROC_PER_NODE) t.py", nprocPerNode="8"), ["too-many-ranks!"]),
        (job("hyperpodrun --nproc_per_node=${GPUS} train.py"), ["bad-launch-option!"]),
        (job("hyperpodrun --nproc_per_node=4 --nnodes=two train.py"), ["bad-launch-option!"]),
        (job("hyperpodrun --nproc_per_node=4 --nnodes=2:2 train.py"), []),
        (job("hyperpodrun --nproc_per_node=4 --nnodes=1:2 train.py"), ["nnodes-range!"]),
        (job("hyperpodrun --nproc_per_node=4 --nnodes 4 train.py"), ["nnodes-mismatch"]),
        (job("hyperpodrun --nproc_per_node=4 --nnodes=4 train.py", replicas=None), []),
        (job("hyperpodrun --nproc_per_node=4 --nnodes=4 train.py", elasticPolicy={"maxReplicas": 4}), []),
    ],
)
def test_launchers_ranks_gpus_and_nodes_are_compared(value, expected):
    assert found(value) == expected


def test_an_option_after_the_script_is_the_scripts_and_the_fix_says_so():
    (finding,) = check_job(job("hyperpodrun train.py --nproc_per_node=4"))
    assert finding.code == "single-process"
    assert finding.fix.startswith("move --nproc_per_node before the script")


def test_each_group_is_judged_by_its_own_gpus_and_nodes_may_be_their_sum():
    command = "hyperpodrun --nnodes=5 --nproc_per_node=4 train.py"
    value = job(command)
    value["spec"]["replicaSpecs"] += job(command, gpus=2, replicas=3)["spec"]["replicaSpecs"]
    (finding,) = check_job(value)
    assert (finding.code, finding.path[2], finding.path[-2:]) == ("too-many-ranks", 1, ("command", 2))


def test_the_training_container_is_checked_and_not_its_neighbour():
    value = job(TOO_MANY)
    template(value)["spec"]["containers"].insert(0, {"name": "logs", "command": ["python", "ship.py"]})
    assert found(value) == ["too-many-ranks!"]


def test_an_injected_template_is_seen_through():
    value = job(TOO_MANY)
    template(value).update(injection.inject(template(value), ON, SidecarSpec("image")).pod)
    (finding,) = check_job(value)
    assert finding.path == (*CONTAINER, "command", len(injection.ENTRYPOINT) + 1)


@pytest.mark.parametrize(
    "rest",
    ["; touch done", " && ./upload.sh", " | tee log\necho done", "\nif [ $? = 0 ]; then touch done; fi"],
)
def test_a_command_that_waits_for_the_agent_is_reported(rest):
    assert found(script(RIGHT + rest)) == ["command-after-agent"]


@pytest.mark.parametrize(
    "rest", [" | tee log | grep loss", " & ./monitor.sh; wait", " || echo crashed", "; code=$?; exit $code"]
)
def test_commands_that_do_run_or_do_not_matter_are_not(rest):
    assert found(script(RIGHT + rest)) == []


SLOW = "hyperpodrun --nproc_per_node=4 --shutdown-timeout 120 train.py"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (job(SLOW), ["shutdown-timeout-overridden"]),
        (job(SLOW, replicas=1, annotations={"drain-timeout": "2m"}), []),
        (job(SLOW, annotations={"enabled": "false"}), []),
        (job(runPolicy={"faultDeadlineSeconds": 20}), ["fault-deadline-too-short"]),
        (job(runPolicy={"faultDeadlineSeconds": 600}), []),
        (job(annotations={"drain-timeout": "5m"}), ["drain-without-gang"]),
        (job(annotations={"drain-timeout": "5m", "gang": "true"}), []),
        (job(annotations={"drain-timeout": "5m", "gang": "false"}), []),
        (job(RIGHT.replace("train", "--inprocess-restart train"), annotations={"drain-timeout": "5m"}), []),
        (job(replicas=1, annotations={"drain-timeout": "3h"}), ["drain-timeout-capped"]),
        (job(annotations={"container": "nobody"}), ["unknown-container"]),
        (job(runPolicy={"cleanPodPolicy": "None"}), ["pods-keep-gpus"]),
        (job(annotations={"drain-signal": "SIGHUP"}), ["bad-annotation"]),
        (job(annotations={"enabled": True}), ["unquoted-annotation!"]),
        (job(replicas=1, annotations={"drain-timeout": 90}), ["unquoted-annotation!"]),
    ],
)
def test_the_drain_and_its_annotations_are_checked(value, expected):
    assert found(value) == expected


@pytest.mark.parametrize(
    ("worker", "expected"),
    [
        ("--nproc_per_node=1 --no-python accelerate launch --num_processes=4 train.py", []),
        ("--nproc_per_node=1 --no_python llamafactory-cli train job.yaml", []),
        ("--no-python bash start.sh", []),
        ("--nproc_per_node=1 -m torch.distributed.run --nproc_per_node=4 train.py", []),
        ("--nproc_per_node=1 spawn.py --num_gpus 4", []),
        ("--nproc_per_node=1 train.py", ["idle-gpus"]),
        ("--nproc_per_node=2 --no-python ./train", ["idle-gpus"]),
        ("--nproc_per_node=8 --no-python ./train", ["too-many-ranks!"]),
    ],
)
def test_gpus_are_not_idle_under_one_worker_that_starts_the_ranks(worker, expected):
    assert found(job(f"hyperpodrun {worker}")) == expected


def having(value, metadata=None, group=None, pod=None, labels=None):
    value["metadata"] |= metadata or {}
    value["spec"]["replicaSpecs"][0] |= group or {}
    template(value)["spec"] |= pod or {}
    template(value)["metadata"] = {"labels": labels or {}}
    return value


QUEUE = {"labels": {"kueue.x-k8s.io/queue-name": "team"}}
LONG_DRAIN = {"drain-timeout": "10m", "gang": "true"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (having(job(), {"name": "a" * 40}), []),
        (having(job(), {"name": "a" * 41}), ["name-too-long"]),
        (having(job(), {"generateName": "a" * 35}), []),
        (having(job(), {"generateName": "a" * 36}), ["name-too-long"]),
        (job(env={"JOB_NAME": "mine"}), ["reserved-variable"]),
        (job(env={"JOB_NAME_POSTFIX": "mine"}), []),
        (having(job(), {"name": "a"}, labels={"HPJob": "a"}), []),
        (having(job(), {"name": "a"}, labels={"HPJob": "b"}), ["reserved-label"]),
        (having(job(), group={"spares": 0}), []),
        (having(job(), group={"spares": 1}), ["spares-without-queue"]),
        (having(job(), QUEUE, group={"spares": 1}), []),
        (having(job(), {"namespace": "hyperpod-ns-team"}), ["no-queue"]),
        (having(job(), {"namespace": "hyperpod-ns-team", **QUEUE}), []),
        (having(job(), pod={"restartPolicy": "Always"}), []),
        (having(job(), pod={"restartPolicy": "Never"}), ["restart-policy"]),
        (job(nprocPerNode=4), ["bad-nproc-per-node"]),
        (job(nprocPerNode="all"), ["bad-nproc-per-node"]),
        (job(nprocPerNode="gpu"), []),
        (job(runPolicy={"cleanPodPolicy": "Running"}), ["bad-clean-pod-policy"]),
        (job(runPolicy={"cleanPodPolicy": "OnlyComplete"}), []),
        (job("hyperpodrun --server-host=127.0.0.1 --nproc_per_node=4 t.py"), ["agent-unreachable"]),
        (job("hyperpodrun --server-host=0.0.0.0 --nproc_per_node=4 t.py"), []),
        (job(elasticPolicy={"gracefulShutdownTimeoutInSeconds": 600}), ["drain-shorter-than-resize"]),
        (job(elasticPolicy={"gracefulShutdownTimeoutInSeconds": 600}, annotations=LONG_DRAIN), []),
        (job(elasticPolicy={"faultyScaleDownTimeoutInSeconds": 30}), []),
        (
            job(elasticPolicy={"faultyScaleDownTimeoutInSeconds": 30}, annotations=LONG_DRAIN),
            ["drain-outlasts-scale-down"],
        ),
    ],
)
def test_the_training_operators_rules_are_checked(value, expected):
    assert found(value) == expected


CLAIM = {"persistentVolumeClaim": {"claimName": "fsx"}}


def saving(arguments="train.py", volume=CLAIM, read_only=False, **annotations):
    value = job(
        f"hyperpodrun --nproc_per_node=4 {arguments}", annotations={"checkpoint": "auto", **annotations}
    )
    template(value)["spec"]["volumes"] = [{"name": "data", **volume}, {"name": "scratch", "emptyDir": {}}]
    trainer(value)["volumeMounts"] = [
        {"name": "data", "mountPath": "/data/", "readOnly": read_only},
        {"name": "scratch", "mountPath": "/data/tmp"},
    ]
    return value


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (saving(), []),
        (saving(volume={"nfs": {"server": "s", "path": "/"}}), []),
        (saving(volume={"hostPath": {"path": "/fsx"}}), []),
        (saving(volume={"hostPath": {"path": "/opt/dlami/nvme"}}), ["checkpoint-no-volume"]),
        (saving(volume={"emptyDir": {}}), ["checkpoint-no-volume"]),
        (saving(volume={"ephemeral": {}}), ["checkpoint-no-volume"]),
        (saving(volume={}), ["checkpoint-no-volume"]),
        (saving(volume={"persistentVolumeClaim": {"readOnly": True}}), ["checkpoint-no-volume"]),
        (saving(read_only=True), ["checkpoint-no-volume"]),
        (saving(volume={"emptyDir": {}}, checkpoint="off"), []),
        (saving("train.py --output_dir /data"), []),
        (saving("train.py --output_dir=out"), []),
        (saving("train.py --output_dir=/$(FROM_THE_IMAGE)/out"), []),
        (saving("train.py --output_dir=/database"), ["checkpoint-folder-not-shared"]),
        (saving("train.py --output-dir /data/tmp/out"), ["checkpoint-folder-not-shared"]),
        (saving("train.py fit --trainer.default_root_dir /out"), ["checkpoint-folder-not-shared"]),
        (saving("--inprocess-restart train.py"), ["checkpoint-in-process"]),
        (saving("train.py --save_only_model --bf16"), ["checkpoint-model-only"]),
        (saving("train.py --save_only_model False"), []),
        (saving(enabled="false"), ["checkpoint-not-enabled"]),
        (saving(**{"drain-timeout": "10m"}), []),
    ],
)
def test_what_keeps_checkpoint_auto_from_protecting_a_job_is_reported(value, expected):
    assert found(value) == expected


@pytest.mark.parametrize(
    ("arguments", "elastic", "expected"),
    [
        ("train.py --deepspeed zero3.json", True, ["checkpoint-deepspeed-resize"]),
        ("train.py --deepspeed zero3.json", False, []),
        ("train.py", True, []),
    ],
)
def test_deepspeed_is_reported_only_for_a_job_that_can_be_resized(arguments, elastic, expected):
    value = saving(arguments)
    if elastic:
        value["spec"]["elasticPolicy"] = {"maxReplicas": 4}
    assert found(value) == expected


def test_a_job_may_opt_out_in_a_namespace_that_checkpoints():
    assert found(job(annotations={"enabled": "false"}), [{"hyperpod-graceful/checkpoint": "auto"}]) == []


def test_the_namespace_and_the_chart_count_but_their_mistakes_are_not_the_jobs():
    namespace = {"hyperpod-graceful/enabled": "true", "hyperpod-graceful/gnag": "true"}
    assert found(job(SLOW), (), Settings()) == []
    assert found(job(SLOW), [namespace], Settings()) == ["shutdown-timeout-overridden"]
    assert found(job(SLOW), [namespace], Settings(drain_timeout=300)) == []


def test_a_misspelt_annotation_gets_a_suggestion_and_a_label_is_told_apart():
    value = job()
    labels = {"hyperpod-graceful/enabled": "true"}
    template(value)["metadata"] = {"annotations": {"hyperpod-graceful/enable": "true"}, "labels": labels}
    misspelt, label = check_job(value)
    assert "did you mean hyperpod-graceful/enabled?" in misspelt.cause
    assert label.code == "annotation-as-label"


def test_one_line_is_short_and_printable_whatever_it_holds():
    line = Finding("some-code", "warning", ("a\n", 0), "\x1b[31m\n" * 100, "fix").one_line()
    assert line.startswith("some-code: ") and len(line) == 250 and line.isprintable()


PIECES = [
    *"'\"`\\$(){}<>|&;#=\n ",
    "<<",
    "$A",
    "A=",
    "if ",
    "fi",
    "case ",
    ";;",
    "sh -c ",
    RIGHT,
    "torchrun ",
]
SCRIPTS = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | SCRIPTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4) | st.integers(), inner),
    max_leaves=4,
)


def slots(owner):
    for key in list(owner) if isinstance(owner, dict) else range(len(owner)):
        yield owner, key
        if isinstance(owner[key], dict | list):
            yield from slots(owner[key])


@seed(1)
@settings(max_examples=400, deadline=None, database=None)
@given(SCRIPTS, st.lists(st.tuples(st.integers(0, 999), ANYTHING), max_size=3))
def test_a_job_of_any_shape_gives_findings_that_fit_a_warning(text, damage):
    annotations = {"drain-timeout": "5m", "container": "trainer", "checkpoint": "auto"}
    value = script(text, env={"A": "b c"}, annotations=annotations, runPolicy={"faultDeadlineSeconds": 1})
    template(value)["spec"] |= {"initContainers": [{"name": "first"}], "terminationGracePeriodSeconds": 9}
    template(value)["spec"]["volumes"] = [{"name": "data", "hostPath": {"path": "/fsx"}}]
    trainer(value)["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    for index, replacement in damage:
        places = list(slots(value))
        owner, key = places[index % len(places)]
        owner[key] = copy.deepcopy(replacement)
    for finding in check_job(value, [{"hyperpod-graceful/gang": text}], ON):
        line = finding.one_line()
        assert line.startswith(finding.code) and len(line) <= 250 and line.isprintable()


@pytest.mark.parametrize("size", [100_000, 1_000_000])
@pytest.mark.parametrize(
    "piece", ["a", " ", "1", "$(", '"$(', "a;", "\\\n", "<<a ", "$A", "A=$A$A;", "env ", "("]
)
@pytest.mark.timeout(30)  # work that grew with the square of the size would take far longer
def test_a_huge_command_does_not_hang_the_check(piece, size):
    assert found(script(piece * (size // len(piece)), env={"A": "b " * 50_000})) == []


def test_the_checks_load_no_yaml_or_kubernetes_library():
    code = "import sys, hyperpod_graceful.lint; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"ruamel", "yaml", "kubernetes", "kopf"}.isdisjoint(loaded.split())


@pytest.mark.parametrize(
    ("resource", "ranks", "codes"),
    [
        ("nvidia.com/mig-1g.10gb", 8, ["too-many-ranks!"]),
        ("nvidia.com/mig-1g.10gb", 2, ["idle-gpus"]),
        ("aws.amazon.com/neuroncore", 8, ["too-many-ranks!"]),
        ("aws.amazon.com/neuron", 2, ["idle-gpus"]),
        ("aws.amazon.com/neuron", 8, []),  # a device has several cores, and each runs a rank
        ("aws.amazon.com/neuron", "auto", []),
    ],
)
def test_mig_slices_and_trainium_count_as_gpus(resource, ranks, codes):
    value = job(f"hyperpodrun --nproc_per_node={ranks} train.py")
    trainer(value)["resources"] = {"limits": {resource: 4}}
    assert found(value) == codes
    assert all(resource in finding.cause for finding in check_job(value))
