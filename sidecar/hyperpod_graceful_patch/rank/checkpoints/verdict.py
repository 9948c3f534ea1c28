"""Gathers what all ranks have found in a resume. It then announces the verdict, or restarts the script."""

import dataclasses
import json
from pathlib import Path

from ... import log
from ...protocol import codec, rank_link, records
from .. import restart
from ..client import Answers, RankClient
from ..errors import BadCheckpoint
from ..process_group import collective_timeout
from . import choosing, markers, trial
from .choosing import Choice
from .trial import Approach, Finding, Plan, Restored, Severity

_MOST_HEARD = 32  # An exchange carries only so many distinct values.


def current_plan() -> Plan | None:
    """What this process was started again for, if it was."""
    return codec.decode(Plan, restart.Start.plan) if restart.Start.plan else None


class ResumeVerdict:
    def __init__(
        self, client: RankClient, choice: Choice, name: str, plan: Plan | None, has_witness: bool
    ) -> None:
        self._client, self._choice, self._name, self._has_witness = client, choice, name, has_witness
        self.plan = plan if plan and (plan.serial, plan.step) == (choice.serial, choice.step) else None
        self.is_open = True  # until the verdict has been given
        self.findings: list[Finding] = []  # of this rank
        self.agreed: list[str] = []  # the parts of the fingerprint that are as they were
        # From these three, trial.approaches works out what else there is to try.
        self.first_approach = Approach()
        self.ways = [int(Restored.SAFE)]
        self.rerun: trial.Rerun = "never"

    @property
    def approach(self) -> Approach:
        """The one that this start takes."""
        return self.plan.approach if self.plan and self.plan.approach else self.first_approach

    def note(self, severity: Severity, text: str, about_data: bool = False) -> None:
        log.debug("the resume is %s: %s", severity.name, text)
        self.findings.append(Finding(severity, text, about_data))

    def other_training(self, why: str) -> None:
        """For a difference that shows only once the script has set itself up."""
        self.restart(Plan("other", why))
        self.note(Severity.INEXACT, why)

    def judge(self, stage: str, findings: list[Finding], patience: float | None = None) -> Finding:
        """Returns the worst finding of all ranks, unless rank 0 restarts them or the checkpoint is bad."""
        finding, is_first = self._worst_of_all(stage, findings, patience), self._client.rank == 0
        log.debug("the worst finding of all ranks at the stage %r is %s", stage, finding)
        if finding.severity <= Severity.UNCHECKED:
            return finding
        if stage == "ready" and not finding.about_data:  # No code has used the script's attributes yet.
            self.ways = [self.approach.restored]
        if is_first and not (self.plan and self.plan.mode == "final"):
            self.restart(self.next_plan(finding))
        is_bad = finding.severity == Severity.BAD and self._choice.scripts != "this"
        folder = Path(self._choice.folder or "")
        if is_bad and is_first:
            markers.write_note(folder, markers.BAD, f"it failed its check: {finding.text}")
        self.exchange(f"{stage}/decided", "")  # A restart reaches the other ranks while they wait here.
        if is_bad:
            text = f"{self._choice.path} failed its check: {finding.text}. The next start skips it"
            choosing.report_skipped(self._client, f"{text}. {choosing.advice(folder)}")
            raise BadCheckpoint(text)
        return finding

    def give(self, asks_all_ranks: bool) -> None:
        client, step = self._client, self._choice.step
        finding = self.judge("step", self.findings) if asks_all_ranks else _worst(self.findings)
        self.is_open, more = False, ""
        if finding.severity == Severity.AGREES:
            verdict, more = (
                records.CHECKED,
                f": {listed(['the next step', *self.agreed], 9)} are as they were",
            )
        elif finding.severity < Severity.INEXACT:
            agreed = f"; {listed(self.agreed, 9)} agree" if self.agreed else ""
            verdict = f"{records.UNCHECKED}: {finding.text}{agreed}"
        else:
            verdict = f"{records.INEXACT}: {finding.text}"
        log.debug("the verdict on step %d is %s", step, verdict)
        # The step is announced only now, because the ranks might still have started again from another.
        client.announce("training" if client.in_loop else "left", step)
        if client.rank == 0 or self._choice.state:
            client.say(f"resumed step {step}, {verdict}{more}", is_agreed=asks_all_ranks)
            client.send(rank_link.Checked(verdict))
        if finding.severity >= Severity.INEXACT:
            client.send(records.Incident(records.INEXACT_RESUME, f"the resume from step {step} is {verdict}"))

    def next_plan(self, finding: Finding, in_loading: bool = False) -> Plan | None:
        """No other approach can mend an exception that was raised `in_loading`."""
        choice = self._choice
        tried = (*(self.plan.tried if self.plan else ()), trial.Tried(self.approach, finding.severity))
        about_data = any(each.about_data for each in (finding, *self.findings))
        others = trial.approaches(self.first_approach, self.ways, self.rerun, about_data)
        situation = trial.Situation(choice.scripts, choice.is_other_command, self._has_witness or in_loading)
        return trial.next_plan(tried, finding, [] if in_loading else others, situation)

    def restart(self, plan: Plan | None) -> None:
        """Returns only if there is no plan, or the ranks cannot be restarted."""
        is_possible = restart.is_possible() and restart.Start.number < trial.MOST_RESTARTS
        log.debug("the plan for a restart is %s; a restart is possible: %s", plan, is_possible)
        if plan and is_possible:
            choice, loop = self._choice, self._name.partition("@")[0]
            plan = dataclasses.replace(
                plan, why=plan.why[:400], loop=loop, serial=choice.serial, step=choice.step
            )
            self._client.say(f"starting the script again, after step {plan.step} was loaded: {plan.why}")
            self._client.restart_all(json.dumps(codec.to_json(plan)))

    def exchange(self, stage: str, value: str, patience: float | None = None) -> Answers:
        return self._client.exchange(f"{self._name}/{stage}", value, patience or collective_timeout())

    def _worst_of_all(self, stage: str, findings: list[Finding], patience: float | None) -> Finding:
        mine = _worst(findings)
        levels = self.exchange(stage, f"{mine.severity:d} {mine.about_data:d}", patience)
        if levels is None:
            return _worst([mine, Finding(Severity.UNCHECKED, "the other ranks could not be asked")])
        severity = Severity(int(max(levels)[0]))
        if not severity:
            return mine
        is_heard = mine.severity == severity and self._client.rank < _MOST_HEARD
        texts = self.exchange(f"{stage}/why", mine.text if is_heard else "")
        text = min(filter(None, texts or ()), default="a rank's state is not as it was saved")
        return Finding(severity, text, any(each.endswith("1") for each in levels))


def listed(names: list[str], most: int = 3) -> str:
    *first, last = names if len(names) <= most else [*names[:most], f"{len(names) - most} more"]
    return f"{', '.join(first)} and {last}" if first else last


def _worst(findings: list[Finding]) -> Finding:
    return max(findings, key=lambda each: each.severity, default=Finding())
