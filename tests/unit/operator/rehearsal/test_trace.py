import json

from hyperpod_graceful.rehearsal.trace import RESUMED, UNDISTURBED, Trace

STEP = json.dumps(
    {
        "step": 6,
        "samples": None,
        "learningRates": [0.1],
        "weights": {"w": 1.0},
        "optimizer": {},
        "checksum": None,
    }
)
END = json.dumps({"end": True, "from": 5, "world": 2})


def test_a_line_that_is_half_written_is_not_read_yet(tmp_path):
    (tmp_path / "resumed-0.jsonl").write_text(STEP[:20])
    assert not Trace(tmp_path).has_step()
    (tmp_path / "resumed-0.jsonl").write_text(f"{STEP}\n{END[:5]}")
    assert Trace(tmp_path).has_step()
    assert (Trace(tmp_path).read(RESUMED).first_step, Trace(tmp_path).read(UNDISTURBED).first_step) == (
        6,
        None,
    )


def test_a_run_is_complete_only_when_every_rank_has_ended(tmp_path):
    (tmp_path / "resumed-0.jsonl").write_text(f"{STEP}\n{END}\n")
    assert not Trace(tmp_path).read(RESUMED).complete
    (tmp_path / "resumed-1.jsonl").write_text(f"{STEP}\n")
    assert not Trace(tmp_path).read(RESUMED).complete
    (tmp_path / "resumed-1.jsonl").write_text(f"{STEP}\n{END}\n")
    run = Trace(tmp_path).read(RESUMED)
    assert (run.complete, run.starts_from, sorted(run.steps)) == (True, 5, [0, 1])


def test_a_loop_that_ended_at_once_has_taken_no_step(tmp_path):
    (tmp_path / "resumed-0.jsonl").write_text(f"{END}\n")
    assert not Trace(tmp_path).has_step()
