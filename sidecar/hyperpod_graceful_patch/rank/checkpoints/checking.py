"""Loads a rank's state from a checkpoint, and has all ranks check the result before any update is made."""

import contextlib
import errno
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ... import protocol
from ..client import RankClient
from ..errors import BadCheckpoint, describe
from ..process_group import collective_timeout, distributed
from . import choosing, fingerprint, markers
from .choosing import Choice
from .fingerprint import Fingerprint, Verdict
from .state import files
from .state.training import Stored, TrainingState

_DIFFERS, _UNSURE = "differs: ", "unsure: "
_MOST_NAMED = 3
_LOST_PEER = re.compile(
    r"\b(gloo|nccl)\b|connection (closed|reset|refused)|timed out|broken pipe", re.IGNORECASE
)
_IO_ERROR = re.compile(r"input/output error|stale file handle|transport endpoint", re.IGNORECASE)


class Resume:
    """One rank's resume from the checkpoint that all have chosen."""

    def __init__(self, client: RankClient, choice: Choice, name: str) -> None:
        self.choice, self._client, self._name = choice, client, name
        self.resized = choice.world != client.world
        self._folder = Path(choice.folder or choice.path or "")
        self._unsure: list[str] = []

    @functools.cached_property
    def stored(self) -> Stored:
        with self.loading():
            return files.read(self._folder, self._client.rank % self.choice.world)

    @functools.cached_property
    def of_rank_zero(self) -> Stored:
        with self.loading():
            return files.read(self._folder, 0) if self._client.rank % self.choice.world else self.stored

    @property
    def same_rank(self) -> bool:
        return self._client.rank < self.choice.world

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """An exception in here counts against the checkpoint, unless the cause lies elsewhere."""
        try:
            yield
        except (BadCheckpoint, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # torch.distributed.checkpoint raises one that is no Exception.
            if is_checkpoints_fault(error) and not (self._client.stopping or self._client.broken):
                start = (self.choice.probe or "").rpartition("-")[2]
                markers.write_note(self._folder, f"{markers.LOAD_ERROR}{start}", describe(error))
                self._client.say(f"{self.choice.path} did not load; if that happens again, it is passed by")
            raise

    def restore(self, state: TrainingState) -> None:
        """Follows the framework's own loading."""
        stored = self.stored
        values = stored["tensors"]
        if not stored["sharded"]:
            values = {**self.of_rank_zero["tensors"], **values}
        elif self.resized:
            values = {name: value for name, value in values.items() if name in stored["buffers"]}
        with self.loading():
            missed = state.restore(stored, values, self.same_rank)
        if missed:
            more = f" and {len(missed) - _MOST_NAMED} more" if len(missed) > _MOST_NAMED else ""
            self.inexact(f"{', '.join(missed[:_MOST_NAMED])}{more} could not be restored")

    def check(self, state: TrainingState, step: int) -> None:
        """Raises BadCheckpoint on every rank if any rank's state is not as it was saved."""
        try:
            verdict = self._compare(state, step)
        except Exception as error:
            verdict = Verdict(unsure=[f"anything, after {describe(error)}"])
        mine = f"{_DIFFERS}{verdict.differs}" if verdict.differs else _UNSURE + ", ".join(verdict.unsure)
        answers = self._client.exchange(f"{self._name}/check", mine, collective_timeout())
        for answer in answers or (mine,):
            if answer.startswith(_DIFFERS):
                self.reject(answer.removeprefix(_DIFFERS))
        unsure = max(answers or (f"{_UNSURE}the other ranks' state",), key=len).removeprefix(_UNSURE)
        self.loaded(f"could not compare {unsure}" if unsure else None)

    def loaded(self, unsure: str | None) -> None:
        """Says what the check found. Training goes on from here."""
        if self._client.rank == 0:
            markers.remove(self._folder, f"{markers.LOAD_ERROR}*")
        self._unsure += [unsure] if unsure else []
        checked = (
            "checked: the weights, the optimizer, the learning rates and the step are as they were saved"
        )
        if unsure or not self._unsure:
            self._client.say(f"resumed step {self.choice.step}, {f'but {unsure}' if unsure else checked}")
        self._client.send(protocol.Checked("; ".join(self._unsure) or protocol.CHECKED))

    def inexact(self, why: str) -> None:
        """Training goes on, but not quite as the undisturbed run would have."""
        if why not in self._unsure:
            self._unsure.append(why)
            text = f"the resume from step {self.choice.step} is not exact: {why}"
            self._client.send(protocol.Incident(protocol.INEXACT_RESUME, text))
            self._client.send(protocol.Checked("; ".join(self._unsure)))

    def reject(self, why: str) -> NoReturn:
        markers.write_note(self._folder, markers.BAD, f"it failed its check: {why}")
        text = f"{self.choice.path} failed its check: {why}. The next start passes it by"
        self._client.send(
            protocol.Incident(protocol.CHECKPOINT_PASSED_BY, f"{text}. {choosing.advice(self._folder)}")
        )
        raise BadCheckpoint(text)

    def _compare(self, state: TrainingState, step: int) -> Verdict:
        saved = Fingerprint.load(self.stored["fingerprint"])
        loaded = state.fingerprint(step, saved.weights.keys())
        sharded = self.stored["sharded"] or state.sharded
        if sharded and (self.resized or self.stored["sharded"] != state.sharded):
            saved, loaded = self._of_all_ranks(loaded)
        return fingerprint.compare(saved, loaded, sharded)

    def _of_all_ranks(self, loaded: Fingerprint) -> tuple[Fingerprint, Fingerprint]:
        """The shards are cut otherwise now, so only their sums can be compared."""
        client, saved = self._client, []
        with contextlib.suppress(Exception):  # This rank must join the collective whatever happens.
            ranks = range(client.rank, self.choice.world, client.world)
            saved = [files.read(self._folder, rank)["fingerprint"] for rank in ranks]
        gathered: list[Any] = [(saved, loaded.stored())] * client.world
        if client.world > 1:
            distributed().all_gather_object(gathered, gathered[0])
        before = [Fingerprint.load(each) for shards, _ in gathered for each in shards]
        if len(before) != self.choice.world:
            raise OSError("a state file could not be read")
        return fingerprint.merged(before), fingerprint.merged(Fingerprint.load(now) for _, now in gathered)


def is_checkpoints_fault(error: BaseException) -> bool:
    """An I/O error or a lost peer says nothing of the checkpoint. A missing or truncated file does."""
    if isinstance(error, ConnectionError | TimeoutError) or re.match(r"Dist\w*Error", type(error).__name__):
        return False
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT, errno.EINVAL):
        return False
    return not (_LOST_PEER.search(str(error)) or _IO_ERROR.search(str(error)))
