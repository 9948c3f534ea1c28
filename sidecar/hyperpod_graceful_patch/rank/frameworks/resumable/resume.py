"""At which points of a resumable loop the steps of a resume happen. They stand in their order.

The lines at the top of the saved epoch run again, since they make what the loop needs, such as its loader.
They find the trained weights, and the generators and small objects as they were when that epoch began. All
that they change in the saved state is put right before the next batch.
"""

from pathlib import Path

from ...checkpoints.resume import Resume
from ...checkpoints.state import generators, loaders, plain
from ...checkpoints.state.reader import OTHER_DATA
from ...checkpoints.state.training import Stored
from ...checkpoints.trial import Severity
from . import files
from .keywords import Keywords
from .position import Position, Source


class Resuming:
    def __init__(self, resume: Resume, keywords: Keywords, position: Position, rank: int) -> None:
        self._resume, self._keywords, self._position = resume, keywords, position
        self._path, self._had_this_rank = Path(resume.choice.path or ""), rank < resume.choice.world
        self._saved: Stored = resume.stored["position"]
        self.is_pending = True  # until the loop is back at the saved point

    def load(self) -> None:
        """Within `resumable()`, so that the lines which follow it see the saved values."""
        resume, position = self._resume, self._position
        if self._keywords.sharded and not resume.stored["sharded"]:
            resume.verdict.other_training("the model is sharded now, and was not")
        with resume.loading(), resume.state.loading():
            files.load_modules(self._path, self._keywords)
            self._restore_objects()
        position.unseen, position.epoch_start = dict(self._saved["sources"]), self._saved["epoch_start"]

    def first_epoch(self, epochs: range) -> int:
        epoch: int = self._saved["epoch"]
        if epoch + bool(self._saved["passes"]) > epochs.stop:
            self._resume.verdict.other_training("training now ends before the epoch that was saved")
        return epoch

    @property
    def is_between_epochs(self) -> bool:
        return not self._saved["passes"]

    @property
    def is_reached(self) -> bool:
        """Whether the pass that has just begun is the saved one."""
        return bool(self._position.passes == self._saved["passes"])

    def repeat_epoch_start(self) -> None:
        if start := self._saved["epoch_start"]:
            with self._resume.adding():
                self._keywords.restore(start["objects"])
                if self._had_this_rank:
                    generators.restore(plain.decode(start["generators"]))

    def restore(self, source: Source | None) -> None:
        """Comes before the next batch, or the next epoch. `source` is that of the saved pass."""
        resume = self._resume
        with resume.loading():
            self._load_optimizers()
            self._restore_objects()
        with resume.adding():
            if resume.is_exact:
                resume.restore(resume.choice.step, self._load_again)
            self._position.index = self._saved["index"]
            if source and (stored := self._position.unseen.pop(self._position.passes - 1, None)):
                self._go_to(source, stored)
        self.is_pending = False
        resume.confirm()  # This begins the comparison, and the witness of the first step ends it.
        if not resume.is_exact:
            resume.conclude(None)

    def meet(self, source: Source) -> None:
        """For a loader other than the saved pass's, when this start first sees it."""
        stored = self._position.unseen.pop(self._position.passes - 1, None)
        is_new = [*self._position.sources.values()].count(source) == 1
        if not (stored and is_new) or stored["is_remade"] or not self._fits(source, stored):
            return
        now = stored["reader"]["now"]
        if not self.is_pending:  # The script has run on since the save, and may have set a sampler's epoch.
            attributes = {
                path: {name: each for name, each in changed.items() if plain.is_kind(each, "generator")}
                for path, changed in now["attributes"].items()
            }
            now = {**now, "attributes": attributes}
        source.restore_epoch(stored)
        source.reader.restore({"now": now})

    def _restore_objects(self) -> None:
        self._keywords.restore(self._saved["objects"] | self._resume.stored["large"])

    def _load_optimizers(self) -> None:
        self._resume.state.regroup(self._resume.stored)
        files.load_optimizers(self._path, self._keywords)

    def _load_again(self, weights_differ: bool) -> None:
        if weights_differ:
            files.load_modules(self._path, self._keywords)
        self._load_optimizers()

    def _fits(self, source: Source, stored: Stored) -> bool:
        resume, is_same = self._resume, stored["length"] == loaders.length(source.loader)
        return resume.is_exact and not resume.resized and is_same

    def _go_to(self, source: Source, stored: Stored) -> None:
        resume, position, reader = self._resume, self._position, source.reader
        source.restore_epoch(stored)
        if not self._fits(source, stored):
            if resume.is_exact and not resume.resized:
                resume.verdict.note(Severity.INEXACT, OTHER_DATA, about_data=True)
            if stored["length"] and (length := loaders.length(source.loader)):
                position.index = position.index * length // stored["length"]  # the same share of the epoch
            reader.skip(position.index)
        elif not position.index:
            reader.restore(stored["reader"])
        else:
            resume.expect_next_batch(reader, stored["reader"])
            if not resume.verdict.approach.skips_data:
                reader.trust(stored["reader"])
            elif difference := reader.seek(stored["reader"]):
                resume.verdict.note(Severity.INEXACT, difference, about_data=True)
