"""The chart's rights and webhook rules for each kind of job."""

import pytest
import yaml

from hyperpod_graceful.kinds import KINDS
from hyperpod_graceful.kinds.batch_job import INDEX_LABEL
from hyperpod_graceful.model.config import read_config
from hyperpod_graceful.model.names import meets
from tools.plain_install import template
from tools.toolchain import ROOT

TABLE = yaml.safe_load((ROOT / "charts/hyperpod-graceful/files/kinds.yaml").read_text())


def render(*options):
    done = template(*options)
    assert done.returncode == 0, done.stderr
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each
    }


def webhooks(rendered):
    found = rendered["MutatingWebhookConfiguration", "hyperpod-graceful"]["webhooks"]
    return {each["name"].removesuffix(".hyperpod-graceful.internal"): each for each in found}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_chart_and_the_operator_mean_the_same_jobs_and_pods(kind):
    entry, maker = TABLE[kind.name], KINDS[kind.made_of or kind.name]
    assert (f"{entry['group']}/{entry['version']}", entry["plural"]) == (kind.api_version, kind.plural)
    rules = [(each["key"], each["operator"], tuple(each.get("values", ()))) for each in entry["pods"]]
    assert rules == [(maker.pod_label, "Exists", ()), *maker.pod_rules]


@pytest.mark.parametrize(
    ("off", "plurals", "pods"),
    [
        (
            "pyTorchJob,jobSet,trainJob",
            {"hyperpodpytorchjobs", "jobs"},
            {"pods", "pods.job", "pods.plainjob"},
        ),
        ("hyperPodPyTorchJob,job,pyTorchJob,jobSet", {"trainjobs"}, {"pods.trainjob"}),
    ],
)
def test_a_value_removes_a_kinds_rights_watch_and_pods(off, plurals, pods):
    rendered = render(*(f"--set=kinds.{value}=false" for value in off.split(",")))
    rules = rendered["ClusterRole", "hyperpod-graceful"]["rules"]
    watched = {name for rule in rules if "watch" in rule["verbs"] for name in rule["resources"]}
    assert watched & {kind.plural for kind in KINDS.values()} == plurals
    assert {name for name in webhooks(rendered) if name.startswith("pods")} == pods
    (container,) = rendered["Deployment", "hyperpod-graceful"]["spec"]["template"]["spec"]["containers"]
    config = read_config({each["name"]: each["value"] for each in container["env"]})
    assert {KINDS[name].plural for name in config.kinds} == plurals


def test_fail_holds_back_only_the_kinds_that_are_listed():
    found = webhooks(render("--set=webhook.failurePolicy=Fail,defaults.kinds={PyTorchJob}"))
    assert {name for name in found if found[name]["failurePolicy"] == "Fail"} == {"pods", "pods.pytorchjob"}


def test_a_plain_jobs_pods_reach_the_webhook_and_are_never_held_back():
    found = webhooks(render("--set=webhook.failurePolicy=Fail,defaults.kinds={Job}"))

    def policies(labels):
        rules = [
            (each, each["objectSelector"]["matchExpressions"])
            for name, each in found.items()
            if "pods" in name
        ]
        return [each["failurePolicy"] for each, own in rules if all(meets(labels, **rule) for rule in own)]

    plain = {KINDS["Job"].pod_label: "job"}
    assert (policies(plain), policies({**plain, INDEX_LABEL: "0"})) == (["Ignore"], ["Fail"])


def test_a_job_namespace_gets_the_sidecars_and_the_links_ports():
    policy = render("--set=networkPolicy.jobNamespaces={team}")["NetworkPolicy", "hyperpod-graceful-jobs"]
    ports = [[each["port"] for each in rule["ports"]] for rule in policy["spec"]["ingress"]]
    assert (policy["metadata"]["namespace"], ports) == ("team", [[17070], [17071]])
