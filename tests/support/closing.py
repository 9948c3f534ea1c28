"""Reads the end of a trainer's log."""

import json
import re

LINE = re.compile(r'\[hyperpod-graceful\] outcome=([a-z-]+) exit=(\d+) seconds=([\d.]+) detail=(".*")')


def closing(log):
    """The outcome, exit code and detail of the one closing line."""
    found = LINE.findall(log)
    assert len(found) == 1, f"{len(found)} closing lines in:\n{log[-3000:]}"
    outcome, code, _, detail = found[0]
    return outcome, int(code), json.loads(detail)


def assert_clean_end(log, code, outcome, expected_code):
    """No traceback, and the closing line agrees with the real exit code. Returns its detail."""
    said_outcome, said_code, detail = closing(log)
    assert (said_outcome, said_code, code) == (outcome, expected_code, expected_code), log[-3000:]
    assert "Traceback" not in log, log[log.find("Traceback") :][:3000]
    return detail
