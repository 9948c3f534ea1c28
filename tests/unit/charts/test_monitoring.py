"""The chart's alerts, evaluated by promtool, and its dashboard. A cluster test scrapes the real operator."""

import re
import subprocess

import pytest
import yaml

from hyperpod_graceful.cluster import metrics
from tests.support.prometheus import chart_object, dashboard, dashboard_queries, program
from tools import debian

TEAM = {"namespace": "team"}
BUCKET = 'admission_seconds_bucket{le="%s"}'
FLAT, ONE_STEP = "3x60", "3x54 4x5"  # a sample a minute; alerts are judged after 60 minutes


def one(series, firing, quiet, labels=None):
    return {series: firing}, {series: quiet}, labels or {}


# For each alert: series that make it fire, series that do not, and the labels that it then has.
CASES = {
    "Down": one("injections_total", "3x45", "3x51"),
    "MissedPods": one("missed_pods_total", ONE_STEP, "3x30 4x29"),
    "DrainsTimeOut": (
        {'outcomes_total{outcome="timed-out"}': ONE_STEP},
        {'outcomes_total{outcome="timed-out"}': FLAT, 'outcomes_total{outcome="failed"}': ONE_STEP},
        {},
    ),
    "SlowAdmission": (
        {BUCKET % "1.0": "0+90x60", BUCKET % "2.5": "0+100x60", BUCKET % "+Inf": "0+100x60"},
        {BUCKET % "1.0": "0+100x60", BUCKET % "2.5": "0+100x60", BUCKET % "+Inf": "0+100x60"},
        {},
    ),
    "CertificateExpiring": one("certificate_expiry_timestamp_seconds", f"{6 * 86400}x60", f"{8 * 86400}x60"),
    "SidecarCannotStart": (
        {'skips_total{reason="sidecar-cannot-start"}': ONE_STEP},
        {'skips_total{reason="sidecar-cannot-start"}': FLAT, 'skips_total{reason="not-enabled"}': ONE_STEP},
        {},
    ),
    "IdleGPUs": (
        {'gpu_seconds_total{namespace="team",phase="held"}': "0+480x60"},
        {
            'gpu_seconds_total{namespace="team",phase="held"}': "0x34 480x25",  # for one minute
            'gpu_seconds_total{namespace="team",phase="training"}': "0+480x60",
        },
        {**TEAM, "phase": "held"},
    ),
    "UnprotectedJobs": one('unprotected_jobs{namespace="team"}', "1x60", "0x40 1x19", TEAM),
    "PreemptedWithoutCheckpoint": (
        {'preemptions_total{namespace="team",checkpoint="false"}': ONE_STEP},
        {
            'preemptions_total{namespace="team",checkpoint="false"}': "3x30 0x29",  # a replica restarted
            'preemptions_total{namespace="team",checkpoint="true"}': ONE_STEP,
        },
        TEAM,
    ),
}


@pytest.mark.skipif(not debian.available(), reason="promtool comes from Debian's package")
def test_each_alert_fires_when_it_should_and_not_otherwise(tmp_path):
    spec = chart_object("prometheusrule")["spec"]
    rules = {rule["alert"].removeprefix("HyperPodGraceful"): rule for rule in spec["groups"][0]["rules"]}
    assert rules.keys() == CASES.keys()

    def case(rule, series, alerts):
        given = [{"series": f"hyperpod_graceful_{name}", "values": text} for name, text in series.items()]
        expected = {"eval_time": "60m", "alertname": rule["alert"], "exp_alerts": alerts}
        return {"interval": "1m", "input_series": given, "alert_rule_test": [expected]}

    tests = []
    for name, (firing, quiet, labels) in CASES.items():
        rule = rules[name]
        alert = {"exp_labels": {**rule["labels"], **labels}, "exp_annotations": rule["annotations"]}
        tests += [case(rule, firing, [alert]), case(rule, quiet, [])]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(spec))
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    command = [program("promtool"), "test", "rules", "tests.yaml"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_alerts_and_the_dashboard_use_only_metrics_that_the_operator_has():
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket"]}
    families = [
        each
        for metric in vars(metrics).values()
        if hasattr(metric, "_type") and not isinstance(metric, type)
        for each in metric.describe()
    ]
    exported = {family.name + suffix for family in families for suffix in suffixes[family.type]}
    text = str([chart_object("prometheusrule"), dashboard_queries("team")])
    assert set(re.findall(r"hyperpod_graceful_\w+", text)) <= exported


def test_the_dashboard_asks_its_questions_in_order():
    rows = [panel["title"] for panel in dashboard()["panels"] if panel["type"] == "row"]
    assert [re.search("save|lose|unprotected|idle|operator", title)[0] for title in rows] == [
        "save",
        "lose",
        "unprotected",
        "idle",
        "operator",
    ]


@pytest.mark.parametrize(
    ("options", "label"),
    [([], {"grafana_dashboard": "1"}), (["--set=metrics.dashboard.labels.a=b"], {"a": "b"})],
)
def test_the_dashboard_has_the_label_that_grafana_looks_for(options, label):
    assert label.items() <= chart_object("dashboard", *options)["metadata"]["labels"].items()


def test_the_monitor_selects_the_metrics_service():
    monitor, service = chart_object("servicemonitor")["spec"], chart_object("service-metrics")
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert [each["port"] for each in monitor["endpoints"]] == [
        each["name"] for each in service["spec"]["ports"]
    ]
