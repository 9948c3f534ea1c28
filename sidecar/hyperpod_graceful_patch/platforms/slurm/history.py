"""What a journal's lines say of each start of a job."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...protocol import journal
from ...protocol.records import Checkpoint
from .ending import LOST_NODE, TIME_LIMIT


@dataclass
class JobStart:
    start: journal.Start
    resumed_step: int | None = None
    verdicts: list[str] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    warnings: list[journal.Warned] = field(default_factory=list)
    steps: list[journal.StepEnd] = field(default_factory=list)
    end: journal.End | None = None


@dataclass
class History:
    run: journal.Run | None = None
    starts: list[JobStart] = field(default_factory=list)

    @classmethod
    def of(cls, entries: Iterable[journal.Entry]) -> "History":
        history = cls()
        for entry in entries:
            if isinstance(entry, journal.Run):
                history = cls(entry)
            elif isinstance(entry, journal.Start):
                history.starts.append(JobStart(entry))
            elif history.starts:
                _add(history.starts[-1], entry)
        return history

    @property
    def final_end(self) -> journal.End | None:
        """The last start's end, unless the job is to come back."""
        end = self.starts[-1].end if self.starts else None
        return end if end and end.outcome != "requeued" else None

    def start(self, number: int) -> JobStart | None:
        return next((each for each in reversed(self.starts) if each.start.number == number), None)

    def saves_up_to(self, step: int) -> list[Checkpoint]:
        """The checkpoints of the training that has resumed from this step."""
        saves = [checkpoint for each in self.starts for checkpoint in each.checkpoints]
        loops = [each.loop for each in saves if each.step == step]
        return [each for each in saves if each.loop in loops[-1:]]

    def idle_requeues(self, restarts: int) -> int:
        """How often we have requeued the job since a new step was saved, up to this start."""
        starts = {each.start.number: each for each in self.starts}
        best: dict[str | None, int] = {}
        count = 0
        for number in range(restarts + 1):
            start = starts.get(number)
            if start and _has_advanced(start, best):
                count = 0
            # A start with no line counts too, or a journal that cannot be written would requeue for ever.
            if number < restarts and (
                not start or (start.end and start.end.cause in (TIME_LIMIT, LOST_NODE))
            ):
                count += 1
        return count


def _add(start: JobStart, entry: journal.Entry) -> None:
    match entry:
        case journal.Resumed():
            start.resumed_step = entry.step
        case journal.Verdict():
            start.verdicts.append(entry.verdict)
        case journal.Saved():
            start.checkpoints.append(entry.checkpoint)
        case journal.Warned():
            start.warnings.append(entry)
        case journal.StepEnd():
            start.steps.append(entry)
        case journal.End():
            start.end = entry


def _has_advanced(start: JobStart, best: dict[str | None, int]) -> bool:
    """Updates `best`, each loop's highest step. A script that begins anew each time may rename its loop."""
    unknown = 0 if start.resumed_step is not None else max(best.values(), default=0)
    newer = [each for each in start.checkpoints if each.step > best.get(each.loop, unknown)]
    for each in newer:
        best[each.loop] = max(each.step, best.get(each.loop, 0))
    return bool(newer)
