"""Alternating runs, and how their results are shown."""

import os
from collections.abc import Callable, Mapping
from statistics import median

# The best that a user can do alone: read /status, forward the signal, and choose the exit code.
TRAP = r"""
on_term() {
  exec 3<>/dev/tcp/127.0.0.1/PORT && printf 'GET /status HTTP/1.0\r\n\r\n' >&3 && status=$(cat <&3)
  kill $agent; wait $agent
  case $status in *'"status":"completed"'* | *'"status":"ready"'*) exit 0 ;; *) exit 143 ;; esac
}
trap on_term TERM
AGENT > >(tee tee.log) 2>&1 &
agent=$!
wait $agent
"""


def rounds_or(default: int) -> int:
    """`make bench ROUNDS=1` gives a quick look."""
    return int(os.environ.get("ROUNDS") or default)


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int, unit: str) -> None:
    """Runs each in turn, and compares its median with the first one's."""
    rounds = rounds_or(rounds)
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    first = median(next(iter(samples.values())))
    for name, values in samples.items():
        middle, spread = median(values), f"{min(values):.2f} to {max(values):.2f}, {rounds} runs"
        print(
            f"  {name:<24}{middle:8.2f} {unit}  x{middle / first:<6.2f} {middle - first:+8.2f}  ({spread})",
            flush=True,
        )


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[int(len(values) * share) - 1]
