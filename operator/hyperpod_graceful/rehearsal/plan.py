"""What a rehearsal runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    command: list[str]
    environ: dict[str, str]
    entrypoint: list[str]  # the words that go in front of the command; a stock job has none
    grace: float  # seconds from SIGTERM to SIGKILL
    nodes: int = 1

    @property
    def stock(self) -> bool:
        return not self.entrypoint
