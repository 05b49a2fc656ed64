"""One node of fluke's gossip learning under each policy, as an `implementation` for hunt.py.

Gossip has no server. Here the node stands in a server's place, and each reply reaches it as a neighbour's model.
"""

from copy import deepcopy
from typing import Any

from fluke.algorithms.decentralized.client import GossipClient
from fluke.comm import Channel, TimedMessage
from fluke.server import Server


class _Node(Server):
    policy: str

    def __init__(self, model: Any, test_set: Any, clients: Any, alpha: float = 1.0) -> None:
        super().__init__(model, test_set, clients)
        self.node = GossipClient(-1, deepcopy(model), [], None, None, None, None, policy=self.policy, eta=alpha)
        self.node.set_channel(Channel())
        self.node._num_updates = 1  # a node that has not trained yet reads no message

    def aggregate(self, eligible: Any, client_models: Any) -> None:
        for client, model in zip(eligible, client_models, strict=True):
            self.node.channel.send(TimedMessage(model, "model", client.index, inmemory=True, timestamp=1), -1)
        self.node.receive_model()
        self.model.load_state_dict(self.node.model.state_dict())


class Aggregate(_Node):
    policy = "aggregate"


class Last(_Node):
    policy = "last"


class Random(_Node):
    policy = "random"
