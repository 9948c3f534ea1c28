import queue

import pytest

from hyperpod_graceful_patch.protocol import rank_link
from hyperpod_graceful_patch.rank.client import RankClient


class Wire:
    """Stands in for a rank's connection. The test plays the supervisor."""

    def __init__(self):
        self.messages, self.offers = [], queue.Queue()

    def send(self, message):
        self.messages.append(message)
        if isinstance(message, rank_link.Offer):
            self.offers.put(message)

    def listen(self, receive):
        self.tell = receive

    def sent(self, kind):
        return [each for each in self.messages if isinstance(each, kind)]


@pytest.fixture
def wire():
    return Wire()


@pytest.fixture
def client(wire):
    return RankClient(wire)
