import pytest

from hyperpod_graceful_patch.protocol import codec, peer_link, rank_link
from hyperpod_graceful_patch.protocol.records import AttemptReport, Failure, PodReport
from hyperpod_graceful_patch.protocol.sidecar_link import Notice, SaveNow, Terminate

REPORT = PodReport(
    "running", (AttemptReport("0/2", 0, 2, 1, 5.0, failure=Failure("exit", "a", "b", "p", 1, 2)),)
)


def test_a_message_comes_back_as_it_was_with_camel_case_keys_and_no_empty_options():
    fields = codec.to_json(REPORT)
    assert codec.from_json(PodReport, {**fields, "later": 1}) == REPORT
    assert (fields["v"], fields["attempts"][0]["nodeRank"], "protection" in fields) == (1, 1, False)


@pytest.mark.parametrize("at", ["1", True, None, float("nan"), 10**400, [1]])
def test_a_wrong_required_field_is_named_and_a_wrong_optional_one_is_dropped(at):
    with pytest.raises(ValueError, match='"at": expected float'):
        codec.from_json(Notice, {"attempt": "0/2", "why": "x", "at": at})
    assert codec.from_json(Notice, {"attempt": "0/2", "why": "x", "at": 1, "age": at}).age is None


def test_text_is_bounded_and_cannot_start_a_line():
    assert codec.from_json(SaveNow, {"id": "é\n\x1b", "why": "x" * 9999}) == SaveNow("é  ", "x" * 4096)


def test_a_line_of_another_kind_is_passed_over():
    line = codec.encode_line(Terminate())
    assert (codec.decode_line(line, Notice, Terminate), codec.decode_line(line, Notice)) == (
        Terminate(),
        None,
    )


def test_only_what_could_break_a_line_is_replaced():
    text = "実験\u30001 a\u00a0b \U0001f469\u200d\U0001f52c"
    assert codec.printable(text) == text
    assert codec.printable("a\r\x85\u2028\u2029\x9b\udcffb") == "a      b"


@pytest.mark.parametrize("path", ["/runs/a\u3000b", "/runs/a\tb\n", "/runs/caf\udce9", "/long" * 2000])
def test_a_path_that_ranks_exchange_arrives_unchanged(path):
    offer = peer_link.NodeOffer("resume", (path,), 1, 2)
    for message in (rank_link.Offer("resume", path, 2), offer, rank_link.Exchanged("resume", (path,))):
        assert codec.decode_line(codec.encode_line(message), type(message)) == message
