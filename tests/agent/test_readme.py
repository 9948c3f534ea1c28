"""The README's first commands, as they are printed, give the lines that it shows."""

import re
import shlex

import pytest

from tests.support.ranks import FRAMEWORKS
from tests.support.rehearsing import rehearse
from tools.toolchain import ROOT

SHOWN = re.findall(
    r"^    \$ hyperpod-graceful rehearse (.*)\n((?:    \[rehearse\] .*\n)+)",
    (ROOT / "README.md").read_text(),
    re.M,
)
TRAIN = """
import runpy, sys
sys.argv[1:] = "out", "10000000"
runpy.run_path({!r})
"""


def test_the_readme_shows_both_rehearsals():
    assert [("--resume" in words, "--compare" in words) for words, _ in SHOWN] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize(("words", "lines"), SHOWN, ids=["resume", "compare"])
def test_a_rehearsal_prints_what_the_readme_shows(folder, words, lines):
    (folder / "train.py").write_text(TRAIN.format(str(ROOT / "examples/preemption/with_transformers.py")))
    done = rehearse(folder, *shlex.split(words), environment=FRAMEWORKS, private=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    # The step that was reached and the run's id are new each time.
    printed = re.sub(r"graceful/\w{12}/", "graceful/RUN/", done.stdout.replace(str(folder), "/home/me"))
    if saved := re.search(r"saved: step (\d+)", printed):
        printed = re.sub(rf"(step[ -]|checkpoint-){saved[1]}\b", r"\g<1>39", printed)
    for line in re.sub(r"graceful/\w{12}/", "graceful/RUN/", lines).splitlines():
        assert line.strip() in printed.splitlines()
