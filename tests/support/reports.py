"""Reads JobReports and their metrics in the sandbox."""

import json

from prometheus_client.parser import text_string_to_metric_families

from hyperpod_graceful.model.reports import read_report
from tools.sandbox import cluster


def reports(namespace):
    return sorted(map(read_report, namespace.get("jobreports")["items"]), key=lambda report: report.created)


def report_when(namespace, condition, what):
    """The namespace's latest report, once it meets the condition."""
    found = []

    def met():
        found[:] = reports(namespace)
        return found and condition(found[-1])

    try:
        namespace.wait(met, what, period=0.5)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{found}") from None
    return found[-1]


def final_report(namespace):
    return report_when(namespace, lambda report: report.gone and not report.pods_left, "the report's end")


def status_of_deleted_job(namespace):
    """With nothing left of the job but its report."""
    namespace.delete_job()
    final_report(namespace)
    namespace.kubectl("delete", "--raw", f"/api/v1/namespaces/{namespace.name}/events")
    return json.loads(
        cluster.run("hyperpod-graceful", "status", "job", "-n", namespace.name, "-o", "json").stdout
    )


def metric(namespace, name, **labels):
    """Summed over the replicas."""
    wanted = {"namespace": namespace.name, **labels}.items()
    families = [family for page in cluster.metrics_pages() for family in text_string_to_metric_families(page)]
    samples = [sample for family in families for sample in family.samples]
    return sum(
        s.value for s in samples if s.name == f"hyperpod_graceful_{name}" and wanted <= s.labels.items()
    )
