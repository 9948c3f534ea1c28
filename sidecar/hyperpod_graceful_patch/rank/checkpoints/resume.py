"""The steps of one rank's resume, in their order: choose, let the framework load, add, compare.

Each framework's own resume.py says at which of the trainer's methods these steps happen.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ... import log
from ..client import NO_LINK, RankClient
from ..errors import BadCheckpoint, describe, is_checkpoints_fault
from ..process_group import collective_timeout, distributed
from . import agreeing, fingerprint, markers, next_step, witness
from .choosing import Choice, SearchOptions
from .fingerprint import Fingerprint
from .state import files
from .state.reader import OTHER_DATA, RAN_OUT, Reader
from .state.tensors import torch
from .state.training import Stored, TrainingState
from .store import Store
from .trial import Approach, Finding, Plan, Restored, Severity
from .verdict import ResumeVerdict, listed
from .witness import Witness

_READING_SECONDS = 6 * 3600.0  # One rank may read a stream again for longer than a collective would wait.
_RESTART_SECONDS = 3.0


# Step 1: choose.


def choose(
    client: RankClient, store: Store | None, name: str, output: Path, options: SearchOptions
) -> Choice:
    choice = agreeing.agree(client, store, name, output, options, collective_timeout())
    if choice is None:
        if not client.stopping:
            client.warn(f"{client.broken or NO_LINK}, so the script's own choice of checkpoint holds")
        return Choice()
    if choice.state != files.VERSION or (options.plan and options.plan.mode == "plain"):
        return dataclasses.replace(choice, state=0)
    return choice


class Resume:
    def __init__(
        self, client: RankClient, state: TrainingState, choice: Choice, name: str, plan: Plan | None
    ) -> None:
        self.choice, self._client, self.state = choice, client, state
        self.is_exact = bool(choice.state)  # Otherwise the framework resumes alone, and we add nothing.
        self.resized = choice.world != client.world
        self._folder = Path(choice.folder or choice.path or "")
        self._schedulers: list[str] = []  # as they were restored
        self._had_this_rank = client.rank < choice.world
        self._blamed: dict[int, str] = {}  # "loading" or "adding", by the id of the exception
        self.witness = witness.read(self._folder, client.rank) if self.is_exact and not self.resized else None
        self.verdict = ResumeVerdict(client, choice, name, plan, has_witness=self.witness is not None)

    # Step 2: let the framework load.

    def loading(self) -> contextlib.AbstractContextManager[None]:
        """An exception in here counts against the checkpoint, unless the cause lies elsewhere."""
        return self._blaming("loading")

    @functools.cached_property
    def stored(self) -> Stored:
        """This rank's state file. A rank that the saving run did not have reads another rank's."""
        return self._read(self._client.rank % self.choice.world)

    @functools.cached_property
    def of_rank_zero(self) -> Stored:
        return self._read(0) if self._client.rank % self.choice.world else self.stored

    # Step 3: add what the framework forgot.

    def adding(self) -> contextlib.AbstractContextManager[None]:
        """An exception in here is our own, so the script starts again and the framework resumes alone."""
        return self._blaming("adding")

    @property
    def tensors(self) -> dict[str, Any]:
        """Rank 0 keeps what all ranks hold alike, and a shard fits only the rank that saved it."""
        stored, first = self.stored, self.of_rank_zero
        shards = {*first["shards"]} if "shards" in first else first["tensors"] if first["sharded"] else ()
        own = {n: each for n, each in stored["tensors"].items() if not self.resized or n in stored["buffers"]}
        return {**{name: each for name, each in first["tensors"].items() if name not in shards}, **own}

    def consider_epoch_start(self, is_needed: bool, writes_files: bool) -> None:
        """Decides whether the script's hooks for the start of an epoch run again, in mid-epoch."""
        verdict = self.verdict
        # Such a hook could write over a file with the weights of mid-epoch. If the script has a checkpoint
        # of its own, falling back to that one is safer.
        may_rerun = not (writes_files and self.choice.scripts == "older")
        verdict.rerun = "harmless" if not writes_files else "last" if may_rerun else "never"
        verdict.first_approach = Approach(reruns_epoch_start=is_needed and may_rerun)
        if is_needed and not may_rerun:
            text = "the hooks that begin an epoch write files, and would have to run again"
            verdict.note(Severity.INEXACT, text)
        elif writes_files and verdict.approach.reruns_epoch_start:
            verdict.note(Severity.UNCHECKED, "the hooks that begin an epoch have written their files again")

    def expect_next_batch(self, reader: Reader, position: Stored) -> None:
        reader.expect(position, lambda: self.verdict.note(Severity.INEXACT, OTHER_DATA, about_data=True))

    def restore_runtime(self, runtime: Stored) -> None:
        """Goes back to an earlier point of the saved epoch, so that the script repeats what it did there."""
        self.state.restore_runtime(runtime, Restored(self.verdict.approach.restored), self._had_this_rank)

    def restore(self, step: int, load_again: Callable[[bool], None]) -> None:
        """Follows the script's start-up. If that has changed what the framework loaded, it loads again."""
        verdict, choices = self.verdict, self.state.choices(self.stored["moment"])
        distinct = {
            repr({path: [*each] for path, each in choices[way].items()}): way for way in reversed(Restored)
        }
        verdict.ways = sorted(map(int, distinct.values()))
        missed, found = self._put_back(step)
        tables = verdict.exchange("loaded", (found.table or "other") * bool(found.differs)) or ()
        if {*tables} - {"", "frozen"}:
            log.debug("loading again, since these differ after the script's start-up: %s", tables)
            with self.loading():
                load_again("weights" in tables)
            missed, found = self._put_back(step)
        verdict.agreed, self._schedulers = found.agreed, next_step.schedulers(self.state)
        if found.differs:
            verdict.note(Severity.INEXACT if found.is_mild else Severity.BAD, found.differs)
        if found.unsure:
            verdict.note(Severity.UNCHECKED, f"{listed(found.unsure)} could not be compared")
        if missed:
            verdict.note(Severity.UNCHECKED, f"{listed(missed)} could not be restored")

    # Step 4: compare.

    def confirm(self) -> None:
        """All ranks meet here once they have their data, so that no step is taken from a wrong state."""
        findings = self.verdict.findings
        urgent = [each for each in findings if each.severity >= Severity.BAD or each.text == RAN_OUT]
        self.verdict.judge("ready", urgent, _READING_SECONDS)

    def before_evaluation(self) -> None:
        """A hook or a layer that the script installs in a step comes too late for an evaluation before it."""
        if self.verdict.is_open and self.is_exact:
            missing = {*self.stored["moment"].get("structure", ())} - {*self.state.structure()}
            if missing:
                self.verdict.note(Severity.UNCHECKED, f"an evaluation ran while {min(missing)} was missing")

    def conclude(self, step: Witness | None, why_none: str = "") -> None:
        """Comes before the first update, or with None if there is none. It gives the verdict, or restarts."""
        verdict = self.verdict
        if not verdict.is_open:
            return
        if self.witness and step:
            verdict.findings.append(witness.compare(self.witness, step))
        else:
            verdict.findings.insert(0, Finding(Severity.UNCHECKED, why_none or self._why_no_witness()))
        if step and self._of_survivors:
            self._compare_with_survivors(step)
        verdict.give(asks_all_ranks=self.is_exact and bool(step or why_none))
        if self._client.rank == 0:
            markers.remove(self._folder, f"{markers.LOAD_ERROR}*")

    # If any step raises.

    def failed(self, error: BaseException) -> None:
        """The script is about to end with this exception. It returns if no other start could do better."""
        client, verdict, blamed = self._client, self.verdict, self._blamed.get(id(error))
        is_ending = isinstance(error, SystemExit | KeyboardInterrupt | BadCheckpoint)
        if is_ending or not verdict.is_open or client.stopping or client.broken:
            return
        if client.world > 1 and (client.rank or not is_checkpoints_fault(error)):
            time.sleep(_RESTART_SECONDS)  # Another rank may be asking for a restart, which ends this wait.
        if not is_checkpoints_fault(error) or (verdict.plan and verdict.plan.mode in ("plain", "final")):
            log.debug("no other start is tried after %r", error)
            return
        if blamed == "adding":
            verdict.restart(Plan("plain", f"hyperpod-graceful raised {describe(error)}"))
        elif blamed or self.is_exact:
            text = f"{'loading it' if blamed else 'the resumed run'} raised {describe(error)}"
            verdict.restart(verdict.next_plan(Finding(Severity.RAISED, text), in_loading=bool(blamed)))
        if blamed == "loading":
            start = (self.choice.probe or "").rpartition("-")[2]
            markers.write_note(self._folder, f"{markers.LOAD_ERROR}{start}", describe(error))
            client.say(f"{self.choice.path} did not load; if that happens again, it is skipped")

    @property
    def _of_survivors(self) -> Stored:
        """What they keep in place of a witness."""
        found: Stored = self.stored.get("survivors", {}) if self.is_exact and not self.resized else {}
        return found

    def _compare_with_survivors(self, step: Witness) -> None:
        saved = self._of_survivors
        if saved["loss"]:
            self.verdict.findings.append(witness.compare_first_loss(saved["loss"][0], saved["loss"][1], step))
        # The script may replace a scheduler in this step, or make again the one that it had.
        if saved["schedulers"] not in (self._schedulers, next_step.schedulers(self.state)):
            self.verdict.note(
                Severity.INEXACT, f"{listed(saved['schedulers'] or ['no scheduler'])} has been replaced"
            )

    def _read(self, rank: int) -> Stored:
        with self.loading():
            return files.read(self._folder, rank)

    def _put_back(self, step: int) -> tuple[list[str], fingerprint.Comparison]:
        """Returns what could not be restored, and how the result compares with the fingerprint."""
        state, stored, way = self.state, self.stored, Restored(self.verdict.approach.restored)
        missed = state.restore(stored, self.tensors | self._shards_cut_anew(), way, self._had_this_rank)
        saved = Fingerprint.load(stored["fingerprint"])
        loaded, sharded = state.fingerprint(step, saved.weights.keys()), stored["sharded"] or state.sharded
        if self.witness and saved.optimizers != loaded.optimizers:  # The script may yet replace them.
            loaded = dataclasses.replace(loaded, optimizers=None)
        if sharded and (self.resized or stored["sharded"] != state.sharded):
            saved, loaded = self._of_all_ranks(loaded)
        return missed, fingerprint.compare(saved, loaded, sharded)

    def _shards_cut_anew(self) -> dict[str, Any]:
        """After a resize, this rank's part of the shards that we keep and the framework does not."""
        names, present = self.of_rank_zero.get("shards", ()) if self.resized else (), self.state.weights()
        flat = {name: present[name] for name in names if name in present and present[name].start is not None}
        if lost := sorted({*names} - flat.keys() - {*self.stored.get("trained", ())}):
            self.verdict.note(Severity.INEXACT, f"{listed(lost)} cannot be restored after a resize")
        saved = [self._read(rank)["tensors"] for rank in range(self.choice.world) if flat]
        whole = {name: torch().cat([each[name] for each in saved]) for name in flat}
        return {name: whole[name].narrow(0, each.start, len(each.values)) for name, each in flat.items()}

    def _of_all_ranks(self, loaded: Fingerprint) -> tuple[Fingerprint, Fingerprint]:
        """The shards are cut otherwise now, so only their sums can be compared."""
        rank, world = self._client.rank, self._client.world
        saved = [self._read(each)["fingerprint"] for each in range(rank, self.choice.world, world)]
        gathered: list[Any] = [(saved, loaded.stored())] * world
        if world > 1:
            distributed().all_gather_object(gathered, gathered[0])
        before = fingerprint.merged(Fingerprint.load(each) for shards, _ in gathered for each in shards)
        return before, fingerprint.merged(Fingerprint.load(now) for _, now in gathered)

    def _why_no_witness(self) -> str:
        if (plan := self.verdict.plan) and plan.mode == "plain":
            return plan.why
        if not self.is_exact:
            return "it was resumed by the framework alone"
        if self.resized:
            return "another number of ranks takes another next step"
        if self.witness:
            return "no step was left to take"
        if ranks := self._of_survivors.get("worked_out"):
            return f"rank {ranks[0]} was lost before it had ended the step, so its state follows a survivor's"
        if self._of_survivors:
            return "the survivors of a lost rank could not take the next step"
        return "the checkpoint has no witness of its next step"

    @contextlib.contextmanager
    def _blaming(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # torch.distributed.checkpoint raises one that is no Exception.
            self._blamed.setdefault(id(error), what)
            raise
