"""Debian's Prometheus, and what the chart gives it."""

import json

import yaml

from tools import debian
from tools.plain_install import template


def program(name):
    return debian.prometheus() / name


def chart_object(name, *options):
    """What templates/NAME.yaml renders with all monitoring on."""
    values = [
        f"--set=metrics.{part}.enabled=true" for part in ("serviceMonitor", "prometheusRule", "dashboard")
    ]
    done = template(*values, *options, f"--show-only=templates/{name}.yaml")
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)


def dashboard():
    return json.loads(chart_object("dashboard")["data"]["hyperpod-graceful.json"])


def dashboard_queries(namespace):
    """By panel title and letter, with the variables filled in as Grafana would."""
    queries = {}
    for panel in dashboard()["panels"]:
        for target in panel.get("targets", []):
            query = target["expr"].replace("$namespace", namespace)
            queries[panel["title"], target["refId"]] = query.replace("$__range", "1h").replace(
                "$__rate_interval", "20m"
            )
    return queries
