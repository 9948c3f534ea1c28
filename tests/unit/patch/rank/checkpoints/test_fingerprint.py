"""What counts as the same state, as another, and as neither."""

import errno
import math

import pytest

from hyperpod_graceful_patch.rank.checkpoints.fingerprint import Fingerprint, Measure, compare, merged
from hyperpod_graceful_patch.rank.errors import is_checkpoints_fault

WEIGHT = Measure(100, "float32", 400.0, 0.25, False, False)


def state(weight=WEIGHT, moment=WEIGHT, step=7, rate=0.1):
    return Fingerprint(step, [rate], {"w": weight} if weight else {}, {"w.exp_avg": moment} if moment else {})


@pytest.mark.parametrize(
    "loaded",
    [
        state(WEIGHT._replace(squares=400.1)),
        state(WEIGHT._replace(ordered=-0.25)),
        state(WEIGHT._replace(squares=math.nan)),
        state(WEIGHT._replace(squares=500.0, dtype="bfloat16", is_short=True)),
        state(moment=WEIGHT._replace(squares=0.0)),
        state(moment=None),
        state(step=6),
        state(rate=0.05),
    ],
)
@pytest.mark.parametrize("sharded", [False, True])
def test_these_differ(loaded, sharded):
    assert compare(state(), loaded, sharded).differs


@pytest.mark.parametrize(
    ("loaded", "unsure"),
    [
        (state(WEIGHT._replace(squares=400.001)), []),
        (state(WEIGHT._replace(squares=401.0, dtype="bfloat16", is_short=True)), []),
        (state(WEIGHT._replace(squares=401.0, is_short=True)), ["the weights"]),
        (state(WEIGHT._replace(count=50, squares=3.0)), ["the weights"]),
        (state(weight=None), ["the weights"]),
    ],
)
def test_these_let_training_go_on(loaded, unsure):
    verdict = compare(state(), loaded, sharded=True)
    assert (verdict.differs, verdict.unsure) == (None, unsure)


@pytest.mark.parametrize(("last", "differs"), [(100.0, False), (90.0, True)])
def test_shards_add_up_however_they_are_cut_and_repeated(last, differs):
    def shards(*parts):
        return merged(state(WEIGHT._replace(count=count, squares=squares), None) for count, squares in parts)

    verdict = compare(
        shards((50, 150.0), (50, 250.0)), shards(*[(34, 100.0), (34, 200.0), (32, last)] * 2), True
    )
    assert (bool(verdict.differs), verdict.unsure) == (differs, [])


@pytest.mark.parametrize(
    ("error", "counts"),
    [
        (KeyError("optimizer"), True),
        (FileNotFoundError(errno.ENOENT, "optimizer.pt"), True),
        (OSError(errno.EIO, "Input/output error"), False),
        (RuntimeError("Error while deserializing: Input/output error (os error 5)"), False),
        (RuntimeError("Connection closed by peer"), False),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), False),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), False),
        (MemoryError(), False),
    ],
)
def test_only_its_own_errors_count_against_a_checkpoint(error, counts):
    assert is_checkpoints_fault(error) == counts
