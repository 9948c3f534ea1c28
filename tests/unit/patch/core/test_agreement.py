"""Ranks, their connections' threads and their messages, interleaved at random."""

import random

import pytest

from hyperpod_graceful_patch.core.agreement import LAST_BATCH, Agreement, Progress, SaveDecision, Stage
from hyperpod_graceful_patch.protocol.rank_link import SaveRequest

DRAIN = SaveRequest("drain", stop=True)
STEPS = 12


def path(evaluation_batches):
    """What a rank does in turn: "sync" is a collective, and a number is the batch of a safe point."""
    for step in range(STEPS):
        yield from (("sync", step), (0, step))
        if step % 3 == 2:
            yield from ((batch, step) for batch in (*range(1, evaluation_batches), LAST_BATCH))
            yield ("sync", step)


class Rank:
    def __init__(self, evaluation_batches, requests):
        self.agreement = Agreement()
        self.agreement.stage = Stage.TRAINING
        self.path, self.syncs = list(path(evaluation_batches)), 0
        self.unheard, self.unsettled, self.acted = list(requests), [], {}

    def can_train(self, ranks):
        if not self.path:
            return False
        if self.path[0][0] != "sync":
            return not self.agreement.must_wait
        at_sync = [rank.syncs + (bool(rank.path) and rank.path[0][0] == "sync") for rank in ranks]
        return min(at_sync) > self.syncs

    def train(self):
        batch, step = self.path.pop(0)
        if batch == "sync":
            self.syncs += 1
            return
        due = self.agreement.advance(batch)
        self.agreement.forget(due)
        # With as many collectives behind them, ranks hold the same weights and can save together.
        self.acted |= dict.fromkeys(due, (step, self.syncs))


def simulate(seed):
    chance = random.Random(seed)
    requests = [SaveRequest("a", False), SaveRequest("b", False), DRAIN]
    ranks = [Rank(chance.randint(1, 4), chance.sample(requests, 3)) for _ in range(chance.randint(1, 5))]
    offers = {request: [] for request in requests}
    eagerness = chance.choice([0.02, 0.1, 0.5])

    def hear(rank):
        rank.unsettled.append(request := rank.unheard.pop())
        offers[request].append(str(rank.agreement.offer(request)))

    def settle(rank, request):
        rank.unsettled.remove(request)
        assert rank.agreement.settle(request, map(Progress.parse, set(offers[request]))) is SaveDecision.SAVE

    while True:
        training = [rank.train for rank in ranks if rank.can_train(ranks)]
        messages = [lambda rank=rank: hear(rank) for rank in ranks if rank.unheard]
        messages += [
            lambda rank=rank, request=request: settle(rank, request)
            for rank in ranks
            for request in rank.unsettled
            if len(offers[request]) == len(ranks)
        ]
        if not (training or messages):
            return ranks
        chance.choice(messages if messages and (not training or chance.random() < eagerness) else training)()


def test_all_ranks_act_on_each_request_at_the_same_step_and_none_waits_for_ever():
    acted = 0
    for seed in range(400):
        ranks = simulate(seed)
        assert [rank.path for rank in ranks] == [[]] * len(ranks), seed
        assert [rank.acted for rank in ranks] == [ranks[0].acted] * len(ranks), seed
        acted += len(ranks[0].acted)
    assert acted > 600  # the rest came after the last step


def test_it_acts_at_the_very_next_point_after_the_highest():
    agreement = Agreement()
    agreement.offer(DRAIN)
    agreement.settle(DRAIN, [Progress((0, 0), Stage.TRAINING), Progress((2, 0), Stage.TRAINING)])
    assert [agreement.advance(), agreement.advance(), agreement.advance(batch=1)] == [[], [], [DRAIN]]


@pytest.mark.parametrize(
    ("stages", "stop", "decision"),
    [
        (None, True, SaveDecision.IMPOSSIBLE),
        ([Stage.OUTSIDE, Stage.TRAINING], True, SaveDecision.IMPOSSIBLE),
        ([Stage.WARMING_UP, Stage.WARMING_UP], True, SaveDecision.NOTHING_TO_SAVE),
        ([Stage.WARMING_UP, Stage.WARMING_UP], False, SaveDecision.SAVE),
        ([Stage.WARMING_UP, Stage.TRAINING], True, SaveDecision.SAVE),
        ([Stage.TRAINING, Stage.FINISHED], True, SaveDecision.FINISHED),
    ],
)
def test_the_decision_follows_the_rank_that_is_furthest_and_always_ends_the_wait(stages, stop, decision):
    agreement, request = Agreement(), SaveRequest("id", stop)
    agreement.offer(request)
    assert agreement.must_wait
    offers = stages and [Progress((point, 0), stage) for point, stage in enumerate(stages)]
    assert agreement.settle(request, offers) is decision
    assert not agreement.must_wait
    assert (request in agreement.requests) == (decision is SaveDecision.SAVE)
