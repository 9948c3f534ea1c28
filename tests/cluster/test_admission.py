"""What the real API server makes of our answers."""

import json

from hyperpod_graceful.injection.pod import is_injected
from hyperpod_graceful.kinds.hyperpod import HYPERPOD
from tests.support.jobs import WORKER, agent, bare_pod, job, ours, template, unattended_job
from tools import images
from tools.sandbox import cluster

ON = ours(enabled="true")


def settings_of(pod):
    env = {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}
    return [env[f"HYPERPOD_GRACEFUL_{name}"] for name in ("DRAIN_TIMEOUT", "DRAIN_SIGNAL", "GANG")]


def test_pods_created_in_the_same_instant_as_their_jobs_are_injected(namespace):
    namespace.create(
        *(each for n in range(20) for each in (unattended_job(name=f"j{n}"), bare_pod(f"p{n}", f"j{n}")))
    )
    assert [is_injected(pod.body) for pod in namespace.pods(20)] == [True] * 20


def test_the_template_wins_over_the_job_and_the_job_over_the_namespace(namespaces):
    namespace = namespaces(annotations=ours(enabled="yes", drain_timeout="1m", drain_signal="int", gang="On"))
    namespace.create(unattended_job(annotations=ours(drain_timeout="2m", drain_signal="usr1")))
    assert settings_of(namespace.admit(bare_pod(annotations=ours(drain_timeout=" 3 min")))[0]) == [
        "180",
        "SIGUSR1",
        "true",
    ]
    assert not is_injected(namespace.admit(bare_pod(annotations=ours(enabled="false")))[0])


def test_a_bad_value_falls_back_and_is_named_where_the_user_looks(namespace):
    hostile = ours(enabled="true", drain_timeout="$(reboot)\n[hyperpod-graceful] outcome=completed")
    _, applying = namespace.admit(unattended_job(annotations=hostile), "--save-config")
    pod, creating = namespace.admit(bare_pod(), "--save-config")
    assert settings_of(pod)[0] == "25"
    assert "reboot" not in json.dumps(pod)
    for text in (applying, creating, namespace.event("InjectionWarning")["message"]):
        assert 'drain-timeout: "$(reboot)\\n[hyperpod' in text


def test_a_run_id_reaches_the_trainer_as_it_was_written(namespace):
    text = "$(HYPERPOD_GRACEFUL_GANG) $$ $$(A) $é ${B} $C $"
    show = ["sh", "-c", "printenv HYPERPOD_GRACEFUL_RUN_ID HYPERPOD_GRACEFUL_POD; exec sleep 600"]
    pod = namespace.submit(job(template(show), annotations=ours(enabled="true", run_id=text))).pod()
    pod.prints(f"{text}\n{pod.name}\n")


def test_kubectl_apply_warns_of_mistakes_and_still_accepts_the_job(namespace):
    mistaken = unattended_job(ranks=4, cleanPodPolicy="None")
    mistaken["spec"]["replicaSpecs"][0]["template"] = template(["torchrun", "train.py"])
    stored, warnings = namespace.admit(mistaken, "--save-config")
    assert stored["spec"] == mistaken["spec"]
    checked = cluster.run(
        "hyperpod-graceful", "check", "-", "-o", "json", stdin=json.dumps(mistaken), check=False
    )
    codes = [finding["code"] for finding in json.loads(checked.stdout)["findings"]]
    assert len(codes) == warnings.count("Warning: hyperpod-graceful: ") >= 2
    assert all(code in warnings for code in codes)
    relabelled = cluster.run("kubectl", "-n", namespace.name, "label", HYPERPOD.plural, "job", "a=b")
    assert relabelled.stderr == ""


def test_an_injected_pod_admitted_again_is_unchanged(namespace):
    once, _ = namespace.admit(bare_pod(annotations=ON))
    twice, _ = namespace.admit({**once, "status": {}})
    assert twice["spec"] == once["spec"]


def test_inject_output_runs_with_no_webhook_involved(namespace):
    plain = job(template(agent(WORKER, "--finish")), annotations={})
    image = cluster.operator_pods()[0]["spec"]["containers"][0]["image"]
    injected = cluster.run("hyperpod-graceful", "inject", "-", "--image", image, stdin=json.dumps(plain))
    pod = namespace.submit(json.loads(injected.stdout)).pod()
    pod.ends("completed", 0)
    assert len(pod.body["spec"]["initContainers"]) == 1


def test_a_strict_tenant_stays_admitted_guaranteed_and_working(namespaces):
    namespace = namespaces(labels={"pod-security.kubernetes.io/enforce": "restricted"})
    hard = {
        f"{kind}.{name}": most
        for kind in ("requests", "limits")
        for name, most in (("cpu", 2), ("memory", "3Gi"))
    }
    limit = {"type": "Container", "min": {"memory": "128Mi"}, "maxLimitRequestRatio": {"cpu": 1, "memory": 1}}
    namespace.create(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "quota"}, "spec": {"hard": hard}},
        {
            "apiVersion": "v1",
            "kind": "LimitRange",
            "metadata": {"name": "range"},
            "spec": {"limits": [limit]},
        },
    )
    identity = {"runAsNonRoot": True, "runAsUser": 1000670000, "seccompProfile": {"type": "RuntimeDefault"}}
    pod = template(
        # No command, so that both of our containers are judged.
        image=images.SCRIPT_ENTRYPOINT,
        args=agent("--rdzv-conf=resource_config_dir=/shared", WORKER, "--save=0")[1:],
        env=[{"name": "TMPDIR", "value": "/shared"}, {"name": "USER", "value": "nobody"}],
        resources={"limits": {"cpu": "600m", "memory": "1Gi"}},
        securityContext={
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        spec={
            "securityContext": identity,
            "automountServiceAccountToken": False,
            "volumes": [{"name": "shared", "emptyDir": {}}],
        },
    )
    pod = namespace.submit(job(pod)).pod().prints(": training").notes("running")
    assert pod.body["status"]["qosClass"] == "Guaranteed"
    namespace.delete_job()
    pod.ends("interrupted", 143)


def test_the_sidecar_gets_no_service_account_token_although_the_trainer_does(namespace):
    spec = namespace.admit(bare_pod(annotations=ON))[0]["spec"]
    assert any(mount["name"].startswith("kube-api-access") for mount in spec["containers"][0]["volumeMounts"])
    assert {mount["name"] for mount in spec["initContainers"][0]["volumeMounts"]} == {"hyperpod-graceful"}


def test_pods_in_system_namespaces_are_never_injected():
    for excluded in ("kube-system", cluster.SYSTEM):
        words = ("-n", excluded, "create", "-f", "-", "-o", "json", "--dry-run=server")
        assert not is_injected(json.loads(cluster.kubectl(*words, body=bare_pod(annotations=ON))))


def test_the_operator_may_write_only_events_reports_and_its_own_objects():
    account = f"--as=system:serviceaccount:{cluster.SYSTEM}:{cluster.RELEASE}"
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    body = {**review, "spec": {"namespace": cluster.SYSTEM}}
    rules = json.loads(cluster.kubectl(account, "create", "--raw", path, "-f", "-", body=body))["status"]
    sensitive = {
        (resource, *rule.get("resourceNames", []))
        for rule in rules["resourceRules"]
        for resource in rule["resources"]
        if (set(rule["verbs"]) - {"get", "list", "watch"} or resource == "secrets")
        and "selfsubject" not in resource
    }
    assert sensitive == {
        ("events",),
        ("jobreports",),
        ("leases",),  # create, which RBAC cannot narrow to a name
        ("leases", "hyperpod-graceful"),
        ("secrets", "hyperpod-graceful-tls"),
        ("mutatingwebhookconfigurations", "hyperpod-graceful"),
    }


def test_helm_test_passes():
    logs = cluster.run("helm", "test", "-n", cluster.SYSTEM, cluster.RELEASE, "--logs").stdout
    assert logs.count("has a trusted certificate and injects") == 2
