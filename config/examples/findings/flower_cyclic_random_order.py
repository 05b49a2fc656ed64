"""Flower alone: the legacy `FedXgbCyclic`, with the default client manager, must visit 5 clients in each lap."""

import random
import sys

from flwr.common import Parameters
from flwr.server import SimpleClientManager
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedXgbCyclic

random.seed(0)
manager, strategy = SimpleClientManager(), FedXgbCyclic()
for node in range(5):
    manager.register(GridClientProxy(node, None, 0))
visits = [strategy.configure_fit(round, Parameters([], ""), manager)[0][0].cid for round in range(1, 21)]
found = [len(set(visits[start : start + 5])) for start in range(0, 20, 5)]
print(f"expected: [5, 5, 5, 5]\nfound:    {found}")
sys.exit(found != [5, 5, 5, 5])
