"""`make dist`: builds all that a release publishes, except the image."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from tools import plain_install, wheels
from tools.plain_install import CHART, HELM, VERSION
from tools.toolchain import ROOT


def release_notes() -> str | None:
    """This version's section of the changelog."""
    changelog = (ROOT / "CHANGELOG.md").read_text()
    section = re.search(rf"(?ms)^## {re.escape(VERSION)}\n(.*?)(?=^## |\Z)", changelog)
    return section[1].strip() + "\n" if section else None


def mistake(image: str, tag: str | None) -> str | None:
    if not re.fullmatch(r"[a-z0-9.-]+(:\d+)?(/[a-z0-9._-]+)+", image):
        return "set IMAGE to the image's repository, in lower case and with no tag: HOST/OWNER/NAME"
    if tag not in (None, f"v{VERSION}"):
        return f"the tag is {tag}, but pyproject.toml has version {VERSION}"
    if (CHART / "Chart.yaml").read_text() != plain_install.versioned_chart():
        return f"the chart's version is not {VERSION}: run `make manifests`"
    return None if release_notes() else f"CHANGELOG.md has no section `## {VERSION}`"


def package_chart(image: str, folder: Path) -> None:
    """With the published image as its default, so that it installs with no values."""
    with tempfile.TemporaryDirectory() as scratch:
        chart = shutil.copytree(CHART, Path(scratch) / CHART.name)
        yaml = YAML()
        yaml.preserve_quotes = True
        values = yaml.load(chart / "values.yaml")
        values["image"]["repository"] = image
        yaml.dump(values, chart / "values.yaml")
        subprocess.run([HELM, "package", chart, "--destination", folder], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, help="the repository that the image is pushed to")
    parser.add_argument("--tag", help="the git tag, which must name the package's version")
    parser.add_argument("--output", type=Path, default=ROOT / "dist")
    args = parser.parse_args()
    if problem := mistake(args.image, args.tag):
        sys.exit(f"make dist: {problem}")
    args.output.mkdir(exist_ok=True)
    wheels.project(args.output)
    package_chart(args.image, args.output)
    (args.output / "install.yaml").write_text(plain_install.objects(f"--set=image.repository={args.image}"))
    (args.output / "notes.md").write_text(release_notes() or "")
    print(*sorted(args.output.iterdir()), sep="\n")


if __name__ == "__main__":
    main()
