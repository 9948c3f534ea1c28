"""What one check of `doctor` found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CheckResult:
    status: Literal["ok", "warn", "skip", "fail"]  # only "fail" makes the command exit 1
    detail: str
    fix: str | None = None


class CheckFailed(Exception):
    """Ends a check early, with what is wrong and what to do."""

    def __init__(self, detail: str, fix: str) -> None:
        super().__init__(detail)
        self.result = CheckResult("fail", detail, fix)
