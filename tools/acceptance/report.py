"""The results as Markdown that is fit to paste into a public bug report."""

import re
from dataclasses import dataclass
from typing import Literal

_PRIVATE = {
    r"\b\d{12}\b": "ACCOUNT",
    r"\b\d{1,3}(\.\d{1,3}){3}\b": "ADDRESS",
    r"\b([0-9a-f]{1,4}:){3,7}(:?[0-9a-f]{1,4}){1,4}\b": "ADDRESS",
    r"\bi-[0-9a-f]{17}\b": "INSTANCE",
}


@dataclass(frozen=True)
class Result:
    check: str
    verdict: Literal["pass", "FAIL", "skipped"]
    seen: str
    seconds: float
    logs: str = ""


def render(facts: dict[str, str], results: list[Result]) -> str:
    lines = ["## hyperpod-graceful acceptance report", ""]
    lines += [f"- {name}: {value}" for name, value in facts.items()]
    lines += ["", "| Check | Result | Seconds | Seen |", "|---|---|---|---|"]
    lines += [f"| {r.check} | {r.verdict} | {r.seconds:.0f} | {_cell(r.seen)} |" for r in results]
    for result in results:
        if result.logs:
            # A fence that is longer than any run of backticks in the logs, so that they cannot close it.
            fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", result.logs)))
            lines += ["", f"### Logs of {result.check}", "", fence, result.logs.strip(), fence]
    text = "\n".join(lines)
    for pattern, mask in _PRIVATE.items():
        text = re.sub(pattern, mask, text)
    return text


def _cell(text: str) -> str:
    return re.sub(r"([\\|<\[*])", r"\\\1", " ".join(text.split()))
