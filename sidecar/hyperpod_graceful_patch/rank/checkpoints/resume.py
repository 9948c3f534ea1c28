"""One rank's resume: it adds to what the framework has loaded, and all ranks judge the result together."""

import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...protocol import codec, rank_link, records
from .. import restart
from ..client import RankClient
from ..errors import BadCheckpoint, describe, is_checkpoints_fault
from ..process_group import collective_timeout, distributed
from . import choosing, fingerprint, markers, trial, witness
from .choosing import Choice
from .fingerprint import Fingerprint
from .state import files
from .state.reader import RAN_OUT
from .state.tensors import torch
from .state.training import Stored, TrainingState
from .trial import Approach, Finding, Plan, Restored, Severity
from .witness import Witness

_MOST_NAMED = 3
_MOST_HEARD = 32  # An exchange carries only so many distinct values.
_READING_SECONDS = 6 * 3600.0  # One rank may read a stream again for longer than a collective would wait.
_RESTART_SECONDS = 3.0


def current_plan() -> Plan | None:
    """What this process was started again for, if it was."""
    return codec.decode(Plan, restart.Start.plan) if restart.Start.plan else None


class Resume:
    def __init__(self, client: RankClient, choice: Choice, name: str, plan: Plan | None) -> None:
        self.choice, self._client, self._name = choice, client, name
        self.resized = choice.world != client.world
        self.is_open = True  # until the verdict
        self._folder = Path(choice.folder or choice.path or "")
        self._plan = plan if plan and (plan.serial, plan.step) == (choice.serial, choice.step) else None
        self._first = Approach()
        self._rerun: trial.Rerun = "never"
        self._ways = [int(Restored.SAFE)]
        self._findings: list[Finding] = []
        self._agreed: list[str] = []
        self._blamed: dict[int, str] = {}  # by an exception's id: "loading" or "adding"
        self._witness = None if self.resized or not choice.state else witness.read(self._folder, client.rank)

    @functools.cached_property
    def stored(self) -> Stored:
        with self.loading():
            return files.read(self._folder, self._client.rank % self.choice.world)

    @functools.cached_property
    def of_rank_zero(self) -> Stored:
        with self.loading():
            return files.read(self._folder, 0) if self._client.rank % self.choice.world else self.stored

    @property
    def approach(self) -> Approach:
        return self._plan.approach if self._plan and self._plan.approach else self._first

    @property
    def has_witness(self) -> bool:
        return self._witness is not None

    @property
    def tensors(self) -> dict[str, Any]:
        """Rank 0 keeps what all ranks hold alike, and a shard fits only the rank that saved it."""
        stored, first = self.stored, self.of_rank_zero
        shards = {*first["shards"]} if "shards" in first else first["tensors"] if first["sharded"] else ()
        own = {n: each for n, each in stored["tensors"].items() if not self.resized or n in stored["buffers"]}
        return {**{name: each for name, each in first["tensors"].items() if name not in shards}, **own}

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """An exception in here counts against the checkpoint, unless the cause lies elsewhere."""
        return self._blaming("loading")

    def adding(self) -> contextlib.AbstractContextManager[None]:
        """An exception in here is our own, so the framework's resume is then left alone."""
        return self._blaming("adding")

    # The steps of a resume, in their order.

    def consider_epoch_start(self, is_needed: bool, writes_files: bool) -> None:
        """For a checkpoint from the middle of an epoch whose first hooks are the script's."""
        # They could write over a file with the weights of mid-epoch. The script's own checkpoint spares that.
        may_rerun = not (writes_files and self.choice.scripts == "older")
        self._rerun = "harmless" if not writes_files else "last" if may_rerun else "never"
        self._first = Approach(reruns_epoch_start=is_needed and may_rerun)
        if is_needed and not may_rerun:
            self.note(
                Severity.INEXACT, "the hooks that begin an epoch write files, and would have to run again"
            )
        elif writes_files and self.approach.reruns_epoch_start:
            self.note(Severity.UNCHECKED, "the hooks that begin an epoch have written their files again")

    def before_evaluation(self, state: TrainingState) -> None:
        """A hook or a layer that the script installs in a step comes too late for an evaluation before it."""
        if self.is_open and self.choice.state:
            for missing in sorted({*self.stored["moment"].get("structure", ())} - {*state.structure()})[:1]:
                self.note(Severity.UNCHECKED, f"an evaluation ran while {missing} was missing")

    def restore(self, state: TrainingState, step: int, load_again: Callable[[bool], None]) -> None:
        """Follows the script's start-up, which may have changed what the framework had loaded."""
        choices = state.choices(self.stored["moment"])
        distinct = {
            repr({path: [*each] for path, each in choices[way].items()}): way for way in reversed(Restored)
        }
        self._ways = sorted(map(int, distinct.values()))
        missed, verdict = self._put_back(state, step)
        tables = self._exchange("loaded", (verdict.table or "other") * bool(verdict.differs)) or ()
        if {*tables} - {"", "frozen"}:
            with self.loading():
                load_again("weights" in tables)
            missed, verdict = self._put_back(state, step)
        self._agreed = verdict.agreed
        if verdict.differs:
            self.note(Severity.INEXACT if verdict.is_mild else Severity.BAD, verdict.differs)
        if verdict.unsure:
            self.note(Severity.UNCHECKED, f"{_listed(verdict.unsure)} could not be compared")
        if missed:
            self.note(Severity.UNCHECKED, f"{_listed(missed)} could not be restored")

    def restore_moment(self, state: TrainingState, moment: Stored) -> None:
        state.restore_moment(moment, Restored(self.approach.restored), self._client.rank < self.choice.world)

    def note(self, severity: Severity, text: str, about_data: bool = False) -> None:
        self._findings.append(Finding(severity, text, about_data))

    def confirm(self) -> None:
        """All ranks meet here once they have their data. No step is taken from what is plainly wrong."""
        urgent = [each for each in self._findings if each.severity >= Severity.BAD or each.text == RAN_OUT]
        finding = self._worst_of_all("ready", urgent, _READING_SECONDS)
        if finding.severity:
            self._judge("ready", finding)

    def conclude(self, step: Witness | None, why_none: str = "") -> None:
        """Comes before the first update, or with None if there is none. It gives the verdict, or restarts."""
        if not self.is_open:
            return
        if self._witness and step:
            self._findings.append(witness.compare(self._witness, step))
        else:
            self._findings.insert(0, Finding(Severity.UNCHECKED, why_none or self._why_no_witness()))
        is_together = self.choice.state and (step or why_none)
        finding = self._worst_of_all("step", self._findings) if is_together else _worst(self._findings)
        if is_together and finding.severity > Severity.UNCHECKED:
            self._judge("step", finding)
        self.is_open = False
        if self._client.rank == 0:
            markers.remove(self._folder, f"{markers.LOAD_ERROR}*")
        self._announce(finding)

    def other_training(self, why: str) -> None:
        """For a difference that shows only once the script has set itself up."""
        self._restart(Plan("other", why))
        self.note(Severity.INEXACT, why)

    def failed(self, error: BaseException) -> None:
        """The script is about to end with this exception. It returns if no other start could do better."""
        client, blamed = self._client, self._blamed.get(id(error))
        is_ending = isinstance(error, SystemExit | KeyboardInterrupt | BadCheckpoint)
        if is_ending or not self.is_open or client.stopping or client.broken:
            return
        if client.world > 1 and (client.rank or not is_checkpoints_fault(error)):
            time.sleep(_RESTART_SECONDS)  # Another rank may be asking for a restart, which ends this wait.
        if not is_checkpoints_fault(error) or (self._plan and self._plan.mode in ("plain", "final")):
            return
        if blamed == "adding":
            self._restart(Plan("plain", f"hyperpod-graceful raised {describe(error)}"))
        elif blamed or self.choice.state:
            doing = "loading it" if blamed else "the resumed run"
            self._restart(
                self._next_plan(Finding(Severity.RAISED, f"{doing} raised {describe(error)}"), blamed)
            )
        if blamed == "loading":
            start = (self.choice.probe or "").rpartition("-")[2]
            markers.write_note(self._folder, f"{markers.LOAD_ERROR}{start}", describe(error))
            client.say(f"{self.choice.path} did not load; if that happens again, it is passed by")

    def _put_back(self, state: TrainingState, step: int) -> tuple[list[str], fingerprint.Comparison]:
        stored, same_rank = self.stored, self._client.rank < self.choice.world
        missed = state.restore(
            stored, self.tensors | self._shards_cut_anew(state), Restored(self.approach.restored), same_rank
        )
        saved = Fingerprint.load(stored["fingerprint"])
        loaded, sharded = state.fingerprint(step, saved.weights.keys()), stored["sharded"] or state.sharded
        if self._witness and saved.optimizers != loaded.optimizers:  # The script may yet replace them.
            loaded = dataclasses.replace(loaded, optimizers=None)
        if sharded and (self.resized or stored["sharded"] != state.sharded):
            saved, loaded = self._of_all_ranks(loaded)
        return missed, fingerprint.compare(saved, loaded, sharded)

    def _shards_cut_anew(self, state: TrainingState) -> dict[str, Any]:
        """After a resize, for the shards that we keep and the framework does not."""
        names, present = self.of_rank_zero.get("shards", ()) if self.resized else (), state.weights()
        flat = {name: present[name] for name in names if name in present and present[name].start is not None}
        if lost := sorted({*names} - flat.keys() - {*self.stored.get("trained", ())}):
            self.note(Severity.INEXACT, f"{_listed(lost)} cannot be restored after a resize")
        with self.loading():
            kept = [files.read(self._folder, rank)["tensors"] for rank in range(self.choice.world) if flat]
        whole = {name: torch().cat([each[name] for each in kept]) for name in flat}
        return {name: whole[name].narrow(0, each.start, len(each.values)) for name, each in flat.items()}

    def _of_all_ranks(self, loaded: Fingerprint) -> tuple[Fingerprint, Fingerprint]:
        """The shards are cut otherwise now, so only their sums can be compared."""
        client = self._client
        with self.loading():
            ranks = range(client.rank, self.choice.world, client.world)
            saved = [files.read(self._folder, rank)["fingerprint"] for rank in ranks]
        gathered: list[Any] = [(saved, loaded.stored())] * client.world
        if client.world > 1:
            distributed().all_gather_object(gathered, gathered[0])
        before = fingerprint.merged(Fingerprint.load(each) for shards, _ in gathered for each in shards)
        return before, fingerprint.merged(Fingerprint.load(now) for _, now in gathered)

    def _worst_of_all(self, stage: str, findings: list[Finding], patience: float | None = None) -> Finding:
        mine = _worst(findings)
        levels = self._exchange(stage, f"{mine.severity:d} {mine.about_data:d}", patience)
        if levels is None:
            return _worst([mine, Finding(Severity.UNCHECKED, "the other ranks could not be asked")])
        severity = Severity(int(max(levels)[0]))
        if not severity:
            return mine
        texts = self._exchange(
            f"{stage}/why", mine.text * (mine.severity == severity and self._client.rank < _MOST_HEARD)
        )
        text = min(filter(None, texts or ()), default="a rank's state is not as it was saved")
        return Finding(severity, text, any(each.endswith("1") for each in levels))

    def _judge(self, stage: str, finding: Finding) -> None:
        """Rank 0 decides. The others are restarted while they wait, or hear that training goes on."""
        is_final = self._plan is not None and self._plan.mode == "final"
        if stage == "ready" and not finding.about_data:  # No code has used the script's attributes yet.
            self._ways = [self.approach.restored]
        if self._client.rank == 0 and not is_final:
            self._restart(self._next_plan(finding))
        if finding.severity == Severity.BAD and self.choice.scripts != "this":
            if self._client.rank == 0:
                markers.write_note(self._folder, markers.BAD, f"it failed its check: {finding.text}")
            self._exchange(f"{stage}/decided", "")
            text = f"{self.choice.path} failed its check: {finding.text}. The next start passes it by"
            self._client.send(
                records.Incident(records.CHECKPOINT_PASSED_BY, f"{text}. {choosing.advice(self._folder)}")
            )
            raise BadCheckpoint(text)
        self._exchange(f"{stage}/decided", "")

    def _next_plan(self, finding: Finding, blamed: str | None = None) -> Plan | None:
        tried = (*(self._plan.tried if self._plan else ()), trial.Tried(self.approach, finding.severity))
        about_data = finding.about_data or any(each.about_data for each in self._findings)
        others = [] if blamed else trial.approaches(self._first, self._ways, self._rerun, about_data)
        situation = trial.Situation(
            self.choice.scripts, self.choice.is_other_command, bool(self._witness or blamed)
        )
        return trial.next_plan(tried, finding, others, situation)

    def _restart(self, plan: Plan | None) -> None:
        """Returns only if there is no plan, or the ranks cannot be restarted."""
        if plan and restart.is_possible() and restart.Start.number < trial.MOST_RESTARTS:
            plan = dataclasses.replace(
                plan,
                why=plan.why[:400],
                loop=self._name.partition("@")[0],
                serial=self.choice.serial,
                step=self.choice.step,
            )
            self._client.say(f"starting the script again, after step {plan.step} was loaded: {plan.why}")
            self._client.restart_all(json.dumps(codec.to_json(plan)))

    def _why_no_witness(self) -> str:
        if self._plan and self._plan.mode == "plain":
            return self._plan.why
        if not self.choice.state:
            return "it was resumed by the framework alone"
        if self.resized:
            return "another number of ranks takes another next step"
        return (
            "no step was left to take" if self._witness else "the checkpoint has no witness of its next step"
        )

    def _announce(self, finding: Finding) -> None:
        client, step = self._client, self.choice.step
        if finding.severity == Severity.AGREES:
            verdict, more = (
                records.CHECKED,
                f": {_listed(['the next step', *self._agreed], 9)} are as they were",
            )
        elif finding.severity < Severity.INEXACT:
            agreed = f"; {_listed(self._agreed, 9)} agree" if self._agreed else ""
            verdict, more = f"{records.UNCHECKED}: {finding.text}{agreed}", ""
        else:
            verdict, more = f"{records.INEXACT}: {finding.text}", ""
        # Until here the ranks might still have started again, from another step.
        client.announce("training" if client.in_loop else "left", step)
        if client.rank == 0 or self.choice.state:
            client.say(f"resumed step {step}, {verdict}{more}")
            client.send(rank_link.Checked(verdict))
        if finding.severity >= Severity.INEXACT:
            client.send(records.Incident(records.INEXACT_RESUME, f"the resume from step {step} is {verdict}"))

    def _exchange(self, stage: str, value: str, patience: float | None = None) -> tuple[str, ...] | None:
        return self._client.exchange(f"{self._name}/{stage}", value, patience or collective_timeout())

    @contextlib.contextmanager
    def _blaming(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # torch.distributed.checkpoint raises one that is no Exception.
            self._blamed.setdefault(id(error), what)
            raise


def _worst(findings: list[Finding]) -> Finding:
    return max(findings, key=lambda each: each.severity, default=Finding())


def _listed(names: list[str], most: int = _MOST_NAMED) -> str:
    *first, last = names if len(names) <= most else [*names[:most], f"{len(names) - most} more"]
    return f"{', '.join(first)} and {last}" if first else last
