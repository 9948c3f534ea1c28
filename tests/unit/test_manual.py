"""Keeps the manual's links whole, and its reference lists equal to what the code has.

The lists are read from the command's help, the chart and the source's text, so that moving a module
does not break these tests.
"""

import ast
import contextlib
import functools
import importlib.metadata
import io
import re
import subprocess
import sys

import pytest
import yaml

from tools.bench.__main__ import find as benchmarks
from tools.toolchain import ROOT

DOCS = ROOT / "docs"
CHART = ROOT / "charts/hyperpod-graceful"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("tests/*/README.md")])


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    """Each link within the repository, as its file and its anchor."""
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def rows(page, heading):
    """The cells of each row, in the tables of a reference page whose first column has this heading."""
    tables = re.findall(
        rf"(?m)^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", prose(DOCS / "reference" / page)
    )
    assert tables, f"{page} has no table that starts with {heading}"
    return [line[2:-2].split(" | ") for table in tables for line in table.splitlines()]


def listed(page, heading):
    return {name for row in rows(page, heading) for name in re.findall(r"`([^`]+)`", row[0])}


def command(*words):
    """What the installed command prints, on both streams."""
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="hyperpod-graceful")
    output = io.TextIOWrapper(io.BytesIO(), write_through=True)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):  # noqa: SIM117
        with contextlib.suppress(SystemExit):
            script.load()(list(words))
    return output.buffer.getvalue().decode()


def commands():
    return re.findall(r"(?m)^    ([a-z]+)\b", command("--help"))


@functools.cache
def operator_nodes():
    """Every node of the syntax trees of the operator's source."""
    trees = [ast.parse(path.read_text()) for path in (ROOT / "operator").rglob("*.py")]
    return [node for tree in trees for node in ast.walk(tree)]


def texts(nodes, pattern):
    constants = [node.value for node in nodes if isinstance(node, ast.Constant)]
    return {text for text in constants if isinstance(text, str) and re.fullmatch(pattern, text)}


def arguments_of(callee):
    """The arguments of the operator's calls to anything whose name matches."""
    calls = [node for node in operator_nodes() if isinstance(node, ast.Call)]
    return [call.args for call in calls if re.search(callee, ast.unparse(call.func))]


def assigned_to(variable):
    """All that the operator assigns to variables whose name matches."""
    assignments = [node for node in operator_nodes() if isinstance(node, ast.Assign)]
    found = [each.value for each in assignments if re.search(variable, ast.unparse(each.targets[0]))]
    return [node for value in found for node in ast.walk(value)]


def incident_kinds():
    """The constants that an Incident is made with or compared to, or that a comment calls a kind of it."""
    paths = [*(ROOT / "operator").rglob("*.py"), *(ROOT / "sidecar").rglob("*.py")]
    source = "".join(path.read_text() for path in paths)
    used = re.findall(r"(?:\bIncident\(\s*|\.kind == )(?:\w+\.)?([A-Z_]+)", source)
    constants = re.findall(r'(?m)^([A-Z_]+) = "([a-z-]+)"(.*)', source)
    return {kind for name, kind, comment in constants if name in used or "kind of Incident" in comment}


def leaves(values, stop_at, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value and prefix + key not in stop_at:
            yield from leaves(value, stop_at, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_benchmark_has_its_figures_in_the_manual():
    named = set(re.findall(r"`(\w+)`", prose(DOCS / "reference/performance.md")))
    assert set(benchmarks()) - named == set()


def test_the_index_leads_to_every_page():
    index = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {target for target, _ in links(index)} == {index}


def test_every_page_that_the_code_names_exists():
    folders = ("operator", "sidecar", "charts", "manifests", "tools", "examples", ".github")
    files = [ROOT / "Makefile", *(path for name in folders for path in (ROOT / name).rglob("*"))]
    sources = [path for path in files if path.is_file() and path.suffix != ".pyc"]
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert {page for page in named if not (ROOT / page).exists()} == set()


def test_the_annotations_are_those_that_check_offers_for_an_unknown_key(tmp_path):
    job = yaml.safe_load((ROOT / "manifests/quickstart.yaml").read_text())
    job["metadata"]["annotations"]["hyperpod-graceful/zzz"] = "1"
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    known = re.search(r"the keys under \S+ are (.*)", command("check", str(tmp_path / "job.yaml")))[1]
    assert listed("annotations.md", "`hyperpod-graceful/`") == set(known.split(", "))


def test_the_commands_are_those_in_the_help():
    assert listed("commands.md", "Command") == set(commands())


@pytest.mark.parametrize("name", commands())
def test_a_commands_flags_are_those_in_its_help(name):
    common, *sections = re.split(r"(?m)^## ", prose(DOCS / "reference/commands.md"))
    own = "".join(section for section in sections if section.startswith(f"`{name}`"))
    if name == "rehearse":
        own += prose(DOCS / "guides/rehearsing.md")
    flag = r"(?<![\w-])--?[A-Za-z][\w-]*"
    real = set(re.findall(flag, " ".join(re.findall(r"(?m)^  (-\S.*?)(?:  |$)", command(name, "--help")))))
    assert real - {"-h", "--help"} - set(re.findall(flag, common + own)) == set()
    for usage in re.findall(rf"(?m)^    hyperpod-graceful {name} (.*?)(?: -- .*)?$", own):
        assert set(re.findall(flag, usage)) <= real


def test_the_finding_codes_are_those_in_the_source():
    code = r"[a-z]+(-[a-z]+)+"
    first_arguments = [node for words in arguments_of(r"Finding$") for node in ast.walk(words[0])]
    assert listed("findings.md", "Code") == texts([*first_arguments, *assigned_to(r"\bcode\b")], code)


def test_the_event_reasons_are_those_in_the_source():
    arguments = [
        node for words in arguments_of(r"(?i)warn|post|event") for word in words for node in ast.walk(word)
    ]
    reasons = texts(
        [*arguments, *assigned_to(r"(?i)\b_?(\w+_)?reasons?\b")], r"([A-Z]+[a-z]+){2,}|[A-Z][a-z]+ed"
    )
    # The other reasons are made from the name of an outcome, or from the kind of an incident.
    outcomes = {row[1].strip("`") for row in rows("outcomes.md", "The latest attempt")} | {"unknown"}
    assert outcomes <= texts(operator_nodes(), r"[a-z-]+")
    endings = {"Pod" + outcome.title().replace("-", "") for outcome in outcomes}
    incidents = {kind.title().replace("-", "") for kind in incident_kinds()}
    assert listed("events.md", "Reason") == reasons | endings | incidents


def test_the_chart_values_and_their_defaults_are_those_of_the_chart():
    documented = listed("chart-values.md", "Value")
    values = dict(leaves(yaml.safe_load((CHART / "values.yaml").read_text()), stop_at=documented))
    assert documented == set(values)
    for names, default, _ in rows("chart-values.md", "Value"):
        for name in re.findall(r"`([^`]+)`", names) if default.startswith("`") else ():
            assert values[name] == yaml.safe_load(default.strip("`")), name


def test_the_metrics_and_their_types_are_those_that_the_operator_serves():
    # Another process is used because metrics are global, and other tests add to them.
    script = "import hyperpod_graceful.operate, prometheus_client as p; print(p.generate_latest().decode())"
    page = subprocess.run([sys.executable, "-c", script], text=True, capture_output=True, check=True).stdout
    served = re.findall(r"(?m)^# TYPE hyperpod_graceful_(\w+)(?<!_created) (\w+)", page)
    documented = [
        (re.search(r"\w+", row[0])[0], row[1]) for row in rows("metrics.md", "`hyperpod_graceful_`")
    ]
    assert sorted(documented) == sorted(served)


def test_the_alerts_and_their_severities_are_those_of_the_chart():
    rules = (CHART / "templates/prometheusrule.yaml").read_text()
    alerts = re.findall(r"(?s)alert: HyperPodGraceful(\w+).*?severity: (\w+)", rules)
    documented = [(row[0].strip("`"), row[1]) for row in rows("metrics.md", "`HyperPodGraceful`")]
    assert sorted(documented) == sorted(alerts)
